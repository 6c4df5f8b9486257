"""A value for each token of a free-form response."""

from jaxfid.core import Metric, Signal

TOKEN_LOG_PROBS = Signal("token_log_probs", "variant", "outputs")
#: Where each token ends, in characters of the response. A character that is split over several
#: tokens belongs to all of them, so ends can repeat: give a token to the span that holds `end - 1`.
TOKEN_ENDS = Signal("token_ends", "variant", "outputs")
#: From a second call, for the same tokens.
REPEAT_TOKEN_LOG_PROBS = Signal("repeat_token_log_probs", "variant", "repeat")

SIGNALS = [TOKEN_LOG_PROBS, TOKEN_ENDS, REPEAT_TOKEN_LOG_PROBS]

# These are worked out from the tokens' values, and never stored.
SENTENCE_LOG_PROBS = Signal("sentence_log_probs", "variant", "outputs")
REPEAT_SENTENCE_LOG_PROBS = Signal("repeat_sentence_log_probs", "variant", "repeat")
SENTENCE_ATTRIBUTION = Signal(
    "sentence_attribution",
    "variant",
    "outputs",
    metric="attr_sentence",
    title="attributions by sentence",
)
SOURCES = Metric(SENTENCE_ATTRIBUTION, SENTENCE_ATTRIBUTION)
