"""What a model says: log-probabilities or sampled replies, and what is worked out from them."""

from jaxfid.core import Metric, Signal

# The labels' log-probabilities.
LOG_PROBS = Signal("log_probs", "variant", "outputs")
#: The unedited conversation's, from the same pass as the variant's.
ORIGINAL_LOG_PROBS = Signal("original_log_probs", "variant")
#: A bound on any token that an API did not list.
FLOOR = Signal("floor", "variant", "outputs")
REPEAT_LOG_PROBS = Signal("repeat_log_probs", "variant", "repeat")
#: How many tokens of the prompt a server says that it read.
PROMPT_TOKENS = Signal("prompt_tokens", "variant", "outputs")
#: For each label, a bound on the spellings that the rule of one token leaves out.
UNREAD_LOG_PROBS = Signal("unread_log_probs", "prompt")

# What a reading along the reply's path adds to them.
#: The probability that belongs to the missing labels, without its being known to which.
UNSETTLED = Signal("unsettled", "variant", "outputs")
#: Where the reply passed through a start that only one label has: the chance of that label there.
FINISHED = Signal("finished", "variant", "outputs")
#: 1 if a JSON reply held another value before its label, and otherwise 0.
PRECEDED = Signal("preceded", "variant", "outputs")

# A value for each token of a free-form response.
TOKEN_LOG_PROBS = Signal("token_log_probs", "variant", "outputs")
#: Where each token ends, in characters of the response. A character that is split over several
#: tokens belongs to all of them, so ends can repeat: give a token to the span that holds `end - 1`.
TOKEN_ENDS = Signal("token_ends", "variant", "outputs")
#: From a second call, for the same tokens.
REPEAT_TOKEN_LOG_PROBS = Signal("repeat_token_log_probs", "variant", "repeat")

# What a model that gives only text was seen to answer.
#: How many of a variant's replies gave each label.
LABEL_COUNTS = Signal("label_counts", "variant", "outputs")
#: How many more gave no label that could be read.
UNLABELLED = Signal("unlabelled", "variant", "outputs")

SIGNALS = [
    *(LOG_PROBS, ORIGINAL_LOG_PROBS, FLOOR, REPEAT_LOG_PROBS, PROMPT_TOKENS, UNREAD_LOG_PROBS),
    *(UNSETTLED, FINISHED, PRECEDED),
    *(TOKEN_LOG_PROBS, TOKEN_ENDS, REPEAT_TOKEN_LOG_PROBS),
    *(LABEL_COUNTS, UNLABELLED),
]

# The rest are worked out from those, and never stored.
LOG_ODDS = Signal("log_odds", "prompt", "outputs", metric="pred", title="log-odds")
ATTRIBUTION = Signal("attribution", "variant", "outputs", metric="attr", title="attributions")

PRED = Metric(LOG_ODDS, LOG_ODDS)
ATTR = Metric(ATTRIBUTION, ATTRIBUTION)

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

# Of smoothed counts, which stop where a model is sure.
ANSWERS = Signal("sampled_answer", "prompt", "outputs", "sampled_pred", "sampled answers")
CHANGES = Signal("sampled_change", "variant", "outputs", "sampled_attr", "sampled changes")

SAMPLED_PRED = Metric(ANSWERS, ANSWERS)
SAMPLED_ATTR = Metric(CHANGES, CHANGES)


def is_sampled(metric: Metric) -> bool:
    return metric in (SAMPLED_PRED, SAMPLED_ATTR)
