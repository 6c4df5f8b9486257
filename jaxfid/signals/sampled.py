"""What a model that gives only text was seen to answer, and what is worked out from that."""

from jaxfid.core import Metric, Signal

#: How many of a variant's replies gave each label.
LABEL_COUNTS = Signal("label_counts", "variant", "outputs")
#: How many more gave no label that could be read.
UNLABELLED = Signal("unlabelled", "variant", "outputs")

SIGNALS = [LABEL_COUNTS, UNLABELLED]

# These two are never stored. They are of smoothed counts, which stop where a model is sure.
ANSWERS = Signal("sampled_answer", "prompt", "outputs", "sampled_pred", "sampled answers")
CHANGES = Signal("sampled_change", "variant", "outputs", "sampled_attr", "sampled changes")

SAMPLED_PRED = Metric(ANSWERS, ANSWERS)
SAMPLED_ATTR = Metric(CHANGES, CHANGES)


def is_sampled(metric: Metric) -> bool:
    return metric in (SAMPLED_PRED, SAMPLED_ATTR)
