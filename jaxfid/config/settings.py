"""Every setting, with its default, apart from those of a model and of its API."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jaxfid.config.api import ApiSettings, BudgetSettings
from jaxfid.config.limits import require_limits
from jaxfid.config.validation import validated
from jaxfid.core.errors import JaxfidError, at_least, one_of
from jaxfid.core.objective import READOUTS, Objective, make_objective
from jaxfid.core.readout import Event, compiled


@dataclass
class TaskSettings:
    """What is asked."""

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
    #: What a reply does, in place of labels: contains:TEXT, matches:REGEX or calls:TOOL.
    event: str | None = None
    #: A regular expression whose group holds the label of a text reply.
    label_pattern: str | None = None

    def __post_init__(self) -> None:
        one_of("task.readout", self.readout, *READOUTS)
        one_of("task.quoting", self.quoting, "standard", "none")
        one_of("task.label_rule", self.label_rule, "whole", "one_token", "paper")
        at_least("task.limit", self.limit, 1)
        at_least("task.max_tokens", self.max_tokens, 1)
        if self.event is not None:
            Event.parse(self.event)
        if self.label_pattern and not compiled("task.label_pattern", self.label_pattern).groups:
            raise JaxfidError(
                r"task.label_pattern needs a group around the label, as in 'Grade: (\w+)'."
            )

    @property
    def objective(self) -> Objective:
        options = bool(self.options)
        return make_objective(self.readout, self.labels, options, self.has_response, self.event)

    @property
    def names_a_readout(self) -> bool:
        """Whether it says what is scored. Otherwise, that is each row's own reply."""
        by_labels = self.labels or self.options or self.readout != "labels"
        return bool(by_labels or self.event or self.has_response)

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


@dataclass
class AblationSettings:
    """Which parts of it are deleted."""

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
    budget: int = 40

    def __post_init__(self) -> None:
        units = ("sentence", "word", "line", "block", "auto", "turn", "field", "item", "none")
        one_of("ablation.unit", self.unit, *units)
        scopes = ("user", "last_user", "system", "assistant", "tool", "tool_definition", "all")
        one_of("ablation.scope", self.scope, *scopes)
        one_of("ablation.method", self.method, "auto", "leave_one_out", "subsets", "search")
        at_least("ablation.budget", self.budget, 8)
        at_least("ablation.subsets", self.subsets, 8)
        one_of("ablation.rules", self.rules, "standard", "published", "v1.1", "legacy")
        at_least("ablation.sample", self.sample, 1)
        at_least("ablation.seed", self.seed, 0)
        if self.method == "subsets" and self.sample:
            raise JaxfidError(
                "ablation.sample and ablation.method=subsets cannot go together: a fit needs all "
                "of a prompt's segments. Bound the calls with ablation.subsets and task.limit."
            )


LEVELS = ("prediction", "attribution", "cross-level")


@dataclass
class AuditSettings:
    """What an audit asks of a candidate."""

    bar: float = 0.5
    pred_bar: float | None = None
    attr_bar: float | None = None
    cross_bar: float | None = None
    cross_metric: str = "cross_attn_mean_abs"
    by: list[str] = field(default_factory=list)
    examples: int = 8
    same_label_bar: float | None = None
    require: list[str] = field(default_factory=list)
    until: str = "all"
    seed: int = 0
    earlier: str | None = None

    def __post_init__(self) -> None:
        at_least("audit.examples", self.examples, 0)
        at_least("audit.seed", self.seed, 0)
        one_of("audit.until", self.until, "all", "settled")
        for level in self.require:
            one_of("level in audit.require", level, *LEVELS)
        for key in ("bar", "pred_bar", "attr_bar", "cross_bar"):
            if (bar := getattr(self, key)) is not None and not 0 < bar < 1:
                raise JaxfidError(f"audit.{key} is {bar}; a bar is an r² between 0 and 1.")
        if (bar := self.same_label_bar) is not None and not 0 < bar < 1:
            raise JaxfidError(f"audit.same_label_bar is {bar}; it is a share between 0 and 1.")
        if bar is not None and self.require and "prediction" not in self.require:
            raise JaxfidError(
                "audit.same_label_bar belongs to the prediction level, which audit.require leaves "
                "out. Add prediction to audit.require, or the bar could not close the gate."
            )

    @property
    def needing_a_target(self) -> list[str]:
        """The keys in use that a run with no verdict would silently ignore."""
        used = {
            "require": self.require,
            "until": self.until != "all",
            "earlier": self.earlier,
            "same_label_bar": self.same_label_bar,
        }
        return [f"audit.{key}" for key, value in used.items() if value]


@dataclass
class StandInSettings:
    """The stand-in that an audit fits, and that `command=apply` uses."""

    enabled: bool = True
    models: list[str] = field(default_factory=list)
    coverage: float = 0.9
    path: str | None = None

    def __post_init__(self) -> None:
        if not 0 < self.coverage < 1:
            raise JaxfidError(f"stand_in.coverage is {self.coverage}; give a share, such as 0.9.")


@dataclass
class MeshSettings:
    data: int | None = None
    model: int = 1

    def __post_init__(self) -> None:
        at_least("mesh.data", self.data, 1)
        at_least("mesh.model", self.model, 1)


@dataclass
class DistributedSettings:
    enabled: bool = False
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None


@dataclass
class EngineSettings:
    chunk: int | None = None
    attention: str = "auto"

    def __post_init__(self) -> None:
        one_of("engine.attention", self.attention, "auto", "kernel", "blocks", "plain")
        at_least("engine.chunk", self.chunk, 32)


UNITS = ("sentence", "word")
_FEATURES = ("gradients", "patching", "generation", "labels", "subsets", "hf", "experts")
FEATURES = (*_FEATURES, *(f"{feature}_2k" for feature in _FEATURES), "gradients_20k")
COMMANDS = ("check", "rerun", "rerun_subsets", "explain")
WORKLOADS = (*UNITS, "document_2k", "document_8k", "response", "host", *FEATURES, *COMMANDS)
_TRANSFORMERS = ("padded", "kv_reuse", "captum", "autograd", "generate")
BASELINES = (*_TRANSFORMERS, "llama_cpp", "openvino")


@dataclass
class BenchSettings:
    shape: str | None = None
    sentence_prompts: int = 12
    word_prompts: int = 1
    repeats: int = 3
    baselines: list[str] = field(default_factory=lambda: list(_TRANSFORMERS))
    workloads: list[str] = field(default_factory=lambda: list(UNITS))
    document_prompts: int = 1
    host_prompts: int = 600

    def __post_init__(self) -> None:
        if not self.workloads:
            raise JaxfidError("bench.workloads is empty. Choose some, such as [sentence,word].")
        for workload in self.workloads:
            one_of("bench.workloads entry", workload, *WORKLOADS)
        for baseline in self.baselines:
            one_of("bench.baselines entry", baseline, *BASELINES)
        for kind in ("sentence", "word", "document", "host"):
            at_least(f"bench.{kind}_prompts", getattr(self, f"{kind}_prompts"), 1)
        at_least("bench.repeats", self.repeats, 1)


@dataclass
class BootstrapSettings:
    resamples: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        at_least("bootstrap.resamples", self.resamples, 20)
        at_least("bootstrap.seed", self.seed, 0)


@dataclass
class IntegratedSettings:
    """When integrated gradients have taken enough steps."""

    tolerance: float = 0.02
    max_steps: int = 65

    def __post_init__(self) -> None:
        at_least("integrated.tolerance", self.tolerance, 0)
        at_least("integrated.max_steps", self.max_steps, 9)


@dataclass
class PublishedSettings:
    path: str | None = None


@dataclass
class SystemPromptSettings:
    enabled: bool = False
    path: str | None = None
    reflector: Any = field(default=None, repr=False)
    reflector_max_tokens: int = 4096
    source: str | None = None
    candidates: int = 10
    steps: int = 20
    minibatch: int = 20
    dev_split: str | None = None
    dev_path: str | None = None
    dev_limit: int | None = None
    validation: int = 200
    feedback: str | None = "reason"
    seed: int = 0

    def __post_init__(self) -> None:
        for key in ("candidates", "steps", "minibatch", "dev_limit", "validation"):
            at_least(f"system_prompts.{key}", getattr(self, key), 1)
        at_least("system_prompts.reflector_max_tokens", self.reflector_max_tokens, 1)
        at_least("system_prompts.seed", self.seed, 0)


RUN_COMMANDS = ("explain", "run", "check", "compare", "apply", "bench", "convert", "export")


@dataclass
class Settings:
    command: str = "run"
    models: list[Any] = field(
        default_factory=lambda: [
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "HuggingFaceTB/SmolLM2-360M-Instruct",
        ],
        repr=False,
    )
    target: str | None = None
    tasks: list[str] = field(default_factory=list)
    analyses: list[str] = field(default_factory=lambda: ["heatmaps", "cross", "baselines"])
    signals: list[Any] = field(default_factory=list)
    store: str = "outputs/store"
    out: str | None = None
    dtype: str | None = None
    task: TaskSettings = field(default_factory=TaskSettings)
    ablation: AblationSettings = field(default_factory=AblationSettings)
    api: ApiSettings = field(default_factory=ApiSettings)
    budget: BudgetSettings = field(default_factory=BudgetSettings)
    audit: AuditSettings = field(default_factory=AuditSettings)
    stand_in: StandInSettings = field(default_factory=StandInSettings)
    bootstrap: BootstrapSettings = field(default_factory=BootstrapSettings)
    integrated: IntegratedSettings = field(default_factory=IntegratedSettings)
    published: PublishedSettings = field(default_factory=PublishedSettings)
    system_prompts: SystemPromptSettings = field(default_factory=SystemPromptSettings)
    mesh: MeshSettings = field(default_factory=MeshSettings)
    distributed: DistributedSettings = field(default_factory=DistributedSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    bench: BenchSettings = field(default_factory=BenchSettings)

    def __post_init__(self) -> None:
        one_of("command", self.command, *RUN_COMMANDS)
        one_of("dtype", self.dtype, "auto", "float32", "bfloat16")
        require_limits(self)
        if self.ablation.method == "auto" and self.command != "explain":
            raise JaxfidError(
                "ablation.method=auto is for explain. Name a method, or leave it out."
            )


#: An explanation needs one model, and covers all that it saw.
EXPLAIN_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EXPLAIN_ABLATION = AblationSettings(unit="auto", scope="all", method="auto")


def for_explaining(settings: Settings, given: Collection[str]) -> Settings:
    """With the defaults of `explain` for what neither the `given` keys nor a preset has set."""
    usual, ablation = Settings(), settings.ablation
    for key in ("unit", "scope", "method"):
        if f"ablation.{key}" not in given and vars(ablation)[key] == vars(usual.ablation)[key]:
            ablation = replace(ablation, **{key: vars(EXPLAIN_ABLATION)[key]})
    is_named = "models" in given or settings.models != usual.models
    return replace(
        settings, ablation=ablation, models=settings.models if is_named else [EXPLAIN_MODEL]
    )


# The entries of `signals` that are a researcher's own, and not the names of jaxfid's

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


@dataclass
class OwnSignalSettings:
    """A table in the file `path`. With no path, a table or a function that Python brings."""

    name: str = ""
    path: str | None = None
    column: str | None = None
    model: str | None = None
    field: str | None = None
    combine: str = "sum"
    sparse: bool = False

    def __post_init__(self) -> None:
        self.name = self.name or re.sub(r"[-. ]", "_", Path(self.path or "").stem)
        one_of("a signal's combine", self.combine, "sum", "mean", "max")
        if not _NAME.fullmatch(self.name):
            raise JaxfidError(
                f"{self.name!r} cannot name a signal's column and metrics. Give it a `name` of "
                "Latin letters, digits and underscores that starts with a letter."
            )


def is_own(entry: Any) -> bool:
    """A file's name has a dot, and that of one of jaxfid's signals has none."""
    return not isinstance(entry, str) or "." in entry


def own_signals(entries: Iterable[Any]) -> list[OwnSignalSettings]:
    signals: dict[str, OwnSignalSettings] = {}
    for entry in filter(is_own, entries):
        if not isinstance(entry, str | Mapping):
            raise JaxfidError(
                f"{entry!r:.80} is no signal. Give a name or a file; in Python, wrap a function "
                "as FunctionSignal(name, function), and a table as TableSignal(name, table)."
            )
        keys = {"path": entry} if isinstance(entry, str) else entry
        signal = validated(OwnSignalSettings, keys, "signals.")
        if signals.setdefault(signal.name, signal) is not signal:
            raise JaxfidError(
                f"Two of `signals` are called {signal.name}. Give each its own `name`."
            )
    return list(signals.values())
