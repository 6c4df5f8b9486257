"""What is asked, and which parts of it are deleted."""

from dataclasses import dataclass, field
from typing import Any

from jaxfid.config.choices import at_least, one_of
from jaxfid.core.errors import JaxfidError


@dataclass
class TaskSettings:
    name: str = "custom"
    path: str | None = None
    dataset: str | None = None
    subset: str | None = None
    split: str = "test"
    sheet: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    limit: int | None = None
    system: str | None = None
    template: str | None = None
    labels: list[str] = field(default_factory=list)
    stems: list[str] = field(default_factory=list)
    variants: bool = True
    readout: str = "labels"
    answer: str | None = None
    answer_values: list[str] = field(default_factory=list)
    quoting: str | None = None
    label_rule: str = "whole"
    id: str | None = None
    messages: str | None = None
    #: Fixed messages in OpenAI's format, which follow the system prompt.
    turns: list[Any] = field(default_factory=list)
    prefill: str | None = None
    #: One template for the items of every list, or a mapping from a column to its own.
    item_template: Any = None
    item_separator: str = "\n\n"
    #: A column of lists, or a list of columns.
    options: Any = None
    response: str | None = None
    response_model: str | None = None
    reasoning: str | None = None
    reasoning_model: str | None = None
    max_tokens: int = 256
    #: The field of a JSON reply or of a tool call that holds the label.
    reply_field: str | None = None

    def __post_init__(self) -> None:
        readouts = ("labels", "first_two", "last_word", "choice", "expected")
        one_of("task.readout", self.readout, *readouts)
        one_of("task.quoting", self.quoting, "standard", "none")
        one_of("task.label_rule", self.label_rule, "whole", "one_token", "paper")
        at_least("task.limit", self.limit, 1)
        at_least("task.max_tokens", self.max_tokens, 1)

    @property
    def has_response(self) -> bool:
        """Whether a free-form reply is scored, in place of labels."""
        return bool(self.response or self.response_model)

    @property
    def option_columns(self) -> list[str]:
        several = isinstance(self.options, list | tuple)
        return list(self.options) if several else [self.options] if self.options else []

    @property
    def has_reasoning(self) -> bool:
        return bool(self.reasoning or self.reasoning_model)

    @property
    def pairwise(self) -> bool:
        """Whether a prediction is the vector of all pairwise log-odds."""
        return self.readout == "labels" and len(self.labels) > 2


@dataclass
class AblationSettings:
    unit: str = "sentence"
    scope: str = "user"
    rules: str = "standard"
    sample: int | None = None
    seed: int = 42
    language: str = "en"
    replacement: str = ""
    fields: list[str] = field(default_factory=list)
    method: str = "leave_one_out"
    subsets: int = 64

    def __post_init__(self) -> None:
        units = ("sentence", "word", "line", "turn", "field", "item", "none")
        one_of("ablation.unit", self.unit, *units)
        scopes = ("user", "last_user", "system", "assistant", "tool", "all")
        one_of("ablation.scope", self.scope, *scopes)
        one_of("ablation.method", self.method, "leave_one_out", "subsets")
        at_least("ablation.subsets", self.subsets, 8)
        one_of("ablation.rules", self.rules, "standard", "published", "legacy")
        at_least("ablation.sample", self.sample, 1)
        at_least("ablation.seed", self.seed, 0)
        if self.method == "subsets" and self.sample:
            raise JaxfidError(
                "ablation.sample and ablation.method=subsets cannot go together: a fit needs all "
                "of a prompt's segments. Bound the calls with ablation.subsets and task.limit."
            )
