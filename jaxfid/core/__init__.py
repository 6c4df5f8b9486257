"""What passes between tasks, scorers and the store."""

from jaxfid.core.conversation import (
    Conversation,
    Edit,
    Message,
    Prompt,
    Segment,
    Tool,
    ToolCall,
    Variant,
    variant_edits,
)
from jaxfid.core.hashing import digest
from jaxfid.core.internals import Ablations, Internals
from jaxfid.core.notes import Note
from jaxfid.core.readout import SPELLINGS, Event, Extra, Readout, label_totals, log_odds_of
from jaxfid.core.scorer import (
    Capabilities,
    Facts,
    Generated,
    Job,
    ModelInfo,
    Score,
    Scorer,
    Status,
    capabilities_of,
)
from jaxfid.core.signals import Metric, Signal

__all__ = [
    "SPELLINGS",
    "Ablations",
    "Capabilities",
    "Conversation",
    "Edit",
    "Event",
    "Extra",
    "Facts",
    "Generated",
    "Internals",
    "Job",
    "Message",
    "Metric",
    "ModelInfo",
    "Note",
    "Prompt",
    "Readout",
    "Score",
    "Scorer",
    "Segment",
    "Signal",
    "Status",
    "Tool",
    "ToolCall",
    "Variant",
    "capabilities_of",
    "digest",
    "label_totals",
    "log_odds_of",
    "variant_edits",
]
