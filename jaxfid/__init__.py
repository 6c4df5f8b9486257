"""Measure whether open language models can explain closed ones.

Names are imported on first use, so `import jaxfid` is quick and touches no device.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxfid.core import (
        Ablations,
        Capabilities,
        Conversation,
        Edit,
        Generated,
        Job,
        Message,
        ModelInfo,
        Prompt,
        Readout,
        Score,
        Scorer,
        Tool,
        ToolCall,
    )
    from jaxfid.core.errors import JaxfidError
    from jaxfid.library.calls import apply, audit, compare, explain, load, score
    from jaxfid.library.model import Model
    from jaxfid.library.results import (
        AnalysisResult,
        Audit,
        Explained,
        Explanation,
        Explanations,
        Fidelity,
        Scores,
    )
    from jaxfid.library.signals import FunctionSignal, TableSignal
    from jaxfid.report.estimates import Estimates, StandIn
    from jaxfid.scorers.function import FunctionScorer
    from jaxfid.scorers.hf.scorer import TransformersScorer

#: The lightest first, since a name is looked for in each in turn.
_MODULES = (
    *("core", "core.errors", "scorers.function", "report.estimates", "library.signals"),
    *("library.results", "library.calls", "library.model", "scorers.hf.scorer"),
)

__all__ = [
    "Ablations",
    "AnalysisResult",
    "Audit",
    "Capabilities",
    "Conversation",
    "Edit",
    "Estimates",
    "Explained",
    "Explanation",
    "Explanations",
    "Fidelity",
    "FunctionScorer",
    "FunctionSignal",
    "Generated",
    "JaxfidError",
    "Job",
    "Message",
    "Model",
    "ModelInfo",
    "Prompt",
    "Readout",
    "Score",
    "Scorer",
    "Scores",
    "StandIn",
    "TableSignal",
    "Tool",
    "ToolCall",
    "TransformersScorer",
    "apply",
    "audit",
    "compare",
    "explain",
    "load",
    "score",
]

if not TYPE_CHECKING:  # Hidden, so that type checkers still report a misspelt name.

    def __getattr__(name: str) -> Any:
        for module in _MODULES if name in __all__ else ():
            if export := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
                return export
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
