"""What a reading along the reply's path adds to the labels' log-probabilities."""

from jaxfid.core import Signal

#: The probability that belongs to the missing labels, without its being known to which.
UNSETTLED = Signal("unsettled", "variant", "outputs")
#: Where the reply passed through a start that only one label has: the chance of that label there.
FINISHED = Signal("finished", "variant", "outputs")
#: 1 if a JSON reply held another value before its label, and otherwise 0.
PRECEDED = Signal("preceded", "variant", "outputs")

SIGNALS = [UNSETTLED, FINISHED, PRECEDED]
