"""How well a rule for the labels' spellings serves a model."""

from jaxfid.core import Signal

#: For each label, a bound on the spellings that the rule of one token leaves out.
UNREAD_LOG_PROBS = Signal("unread_log_probs", "prompt")

SIGNALS = [UNREAD_LOG_PROBS]
