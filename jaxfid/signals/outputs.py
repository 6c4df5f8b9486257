"""The labels' log-probabilities, which every model gives, and what is worked out from them."""

from jaxfid.core import Metric, Signal

LOG_PROBS = Signal("log_probs", "variant", "outputs")
#: The unedited conversation's, from the same pass as the variant's.
ORIGINAL_LOG_PROBS = Signal("original_log_probs", "variant")
#: A bound on any token that an API did not list.
FLOOR = Signal("floor", "variant", "outputs")
REPEAT_LOG_PROBS = Signal("repeat_log_probs", "variant", "repeat")
#: How many tokens of the prompt a server says that it read.
PROMPT_TOKENS = Signal("prompt_tokens", "variant", "outputs")

SIGNALS = [LOG_PROBS, ORIGINAL_LOG_PROBS, FLOOR, REPEAT_LOG_PROBS, PROMPT_TOKENS]

# These two are never stored.
LOG_ODDS = Signal("log_odds", "prompt", "outputs", metric="pred", title="log-odds")
ATTRIBUTION = Signal("attribution", "variant", "outputs", metric="attr", title="attributions")

PRED = Metric(LOG_ODDS, LOG_ODDS)
ATTR = Metric(ATTRIBUTION, ATTRIBUTION)
