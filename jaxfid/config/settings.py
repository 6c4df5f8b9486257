"""Every setting, with its default, apart from those of a model and of its API.

`make docs` copies each `#:` comment above a setting into docs/configuration.md.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from jaxfid.config.api import ApiSettings, BudgetSettings
from jaxfid.config.limits import TOKENS, Between, OneOf, Section, Seed, Share
from jaxfid.config.model import DTYPES
from jaxfid.config.validation import validated
from jaxfid.core.errors import JaxfidError
from jaxfid.core.objective import OBJECTIVES, Objective, make_objective
from jaxfid.core.readout import Event, compiled


@dataclass
class TaskSettings(Section):
    """The rows, the prompt, and what is read from the model. `task=NAME` starts from a preset."""

    prefix = "task."
    #: The task's name in the output, and that of its file in `$JAXFID_DATA`.
    name: str = "custom"
    #: A file of rows, of up to 1 GiB.
    path: str | None = None
    #: A data set on the Hugging Face hub, in place of a file.
    dataset: str | None = None
    #: Its configuration.
    subset: str | None = None
    #: Its split.
    split: str = "test"
    #: The sheet of a workbook, if several have your columns.
    sheet: str | None = None
    #: That of a text file which is not Unicode, such as `cp1252` from Excel on Windows.
    encoding: str | None = None
    #: Needed only if it is not a comma, `tab`, `;` or `|`.
    delimiter: str | None = None
    #: Use only the first rows.
    limit: Annotated[int | None, Between(1)] = None
    #: The system prompt. It replaces a conversation's own.
    system: str | None = None
    #: The user's message, with `{column}` where a cell goes.
    template: str | None = None
    #: The replies that are allowed, two or more.
    labels: list[str] = field(default_factory=list)
    #: The first token of each label that has several, such as `contr` for `contradiction`. APIs and
    #: the rule `one_token` use it.
    stems: list[str] = field(default_factory=list)
    #: Also count a label in other cases, and after a space or an underscore.
    variants: bool = True
    #: What is explained. `labels` compares every pair of labels, and `first_two` only those.
    #: `choice` sets the chosen label against the rest, `expected` is the mean of numeric labels,
    #: and `last_word` scores the text's last word.
    readout: Annotated[str, OneOf(OBJECTIVES)] = "labels"
    #: The column of true answers.
    answer: str | None = None
    #: How that column writes each label, in the labels' order, such as `[1,0]`.
    answer_values: list[str] = field(default_factory=list)
    #: `standard` if quotation marks enclose cells, or `none` if they are text. Needed only where a
    #: file could be read both ways.
    quoting: Annotated[str | None, OneOf(["standard", "none"])] = None
    #: Which spellings count on a local model: `whole` (all), `one_token`, or `paper` (`one_token`
    #: for chat models only).
    label_rule: Annotated[str, OneOf(["whole", "one_token", "paper"])] = "whole"
    #: The column that names each row.
    id: str | None = None
    #: The column of conversations or logged requests. `*` is the whole row.
    messages: str | None = None
    #: Few-shot messages in OpenAI's format, which follow the system prompt and end with the
    #: assistant's.
    turns: list[Any] = field(default_factory=list)
    #: Text that starts the reply. Leave out any space at its end.
    prefill: str | None = None
    #: How each item of a list is written, with `{item}`, `{number}` or its fields. A mapping gives
    #: each column its own.
    item_template: Any = None
    #: What stands between the items.
    item_separator: str = "\n\n"
    #: Each row's own labels: a column of lists, or a list of columns.
    options: Any = None
    #: The column of a free-form reply to score.
    response: str | None = None
    #: A model that writes that reply, once and greedily.
    response_model: str | None = None
    #: The column of reasoning, after which the label is read.
    reasoning: str | None = None
    #: A model that writes that reasoning.
    reasoning_model: str | None = None
    #: The longest response or reasoning that a model may write.
    max_tokens: Annotated[int, TOKENS] = 256
    #: The field of a JSON reply or a tool call that holds the label, such as `result.queue`.
    reply_field: str | None = None
    #: What a reply does, in place of labels: `contains:TEXT`, `matches:REGEX` or `calls:TOOL`.
    event: str | None = None
    #: A regular expression whose group holds the label of a text reply.
    label_pattern: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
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


_UNITS = ("sentence", "word", "line", "block", "auto", "turn", "field", "item", "none")
_SCOPES = ("user", "last_user", "system", "assistant", "tool", "tool_definition", "all")


@dataclass
class AblationSettings(Section):
    """Which parts of the prompt are deleted."""

    prefix = "ablation."
    #: `sentence`, `word`, `line`, `block`, `auto`, `turn`, `field`, `item`, or `none` to compare
    #: predictions only.
    unit: Annotated[str, OneOf(_UNITS)] = "sentence"
    #: Which messages are edited: `user`, `last_user`, `system`, `assistant` (with any reasoning),
    #: `tool` (results), `tool_definition` or `all`.
    scope: Annotated[str, OneOf(_SCOPES)] = "user"
    #: How text is cut: `standard`, the authors' `published` rules, or those of an earlier version,
    #: `v1.1` or `legacy` (1.0.0).
    rules: Annotated[str, OneOf(["standard", "published", "v1.1", "legacy"])] = "standard"
    #: Delete only this many segments of the whole run, drawn at random and the same for all models.
    sample: Annotated[int | None, Between(1)] = None
    #: Draws the sample, or the subsets.
    seed: Seed = 42
    #: The language in which sentences are found.
    language: str = "en"
    #: Text to put in a deleted segment's place.
    replacement: str = ""
    #: Edit only the text from these columns, such as `[passage,docs.text]`.
    fields: list[str] = field(default_factory=list)
    #: `leave_one_out`, `subsets` or `search`. Under `explain`, `auto` searches long prompts.
    method: Annotated[str, OneOf(["auto", "leave_one_out", "subsets", "search"])] = "leave_one_out"
    #: The variants of each prompt under `subsets`. Raising it scores only the new ones.
    subsets: Annotated[int, Between(8, 10_000)] = 64
    #: The most variants of each prompt under `search`.
    budget: Annotated[int, Between(8, 100_000)] = 40

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method == "subsets" and self.sample:
            raise JaxfidError(
                "ablation.sample and ablation.method=subsets cannot go together: a fit needs all "
                "of a prompt's segments. Bound the calls with ablation.subsets and task.limit."
            )


LEVELS = ("prediction", "attribution", "cross-level")


@dataclass
class AuditSettings(Section):
    """What an audit asks of a candidate."""

    prefix = "audit."
    #: The fidelity that a candidate must reach.
    bar: Annotated[float, Share()] = 0.5
    #: Another bar for prediction.
    pred_bar: Annotated[float | None, Share()] = None
    #: Another bar for attribution.
    attr_bar: Annotated[float | None, Share()] = None
    #: Another bar for the cross-level.
    cross_bar: Annotated[float | None, Share()] = None
    #: What the cross-level judges: any `cross_` metric of fidelity.csv.
    cross_metric: str = "cross_attn_mean_abs"
    #: Columns to break fidelity down by. Past 12 values, numbers become quartiles and rare texts
    #: one group.
    by: list[str] = field(default_factory=list)
    #: How many prompts the report paints.
    examples: Annotated[int, Between(0)] = 8
    #: The share of prompts on which a candidate must give the target's label, to qualify for
    #: prediction. Unset, it is a quarter of the way from chance to 1, and at most 0.75.
    same_label_bar: Annotated[float | None, Share()] = None
    #: Exit with 3 unless these levels have a candidate that qualifies: `prediction`, `attribution`,
    #: `cross-level`.
    require: Annotated[list[str], OneOf(LEVELS)] = field(default_factory=list)
    #: `settled` stops scoring once the verdict is clear.
    until: Annotated[str, OneOf(["all", "settled"])] = "all"
    #: Draws the order of the prompts for that.
    seed: Seed = 0
    #: The folder of an earlier audit, to compare with. Prompts are matched by `task.id`, or else by
    #: their text, or else by row.
    earlier: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.same_label_bar and self.require and "prediction" not in self.require:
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
class StandInSettings(Section):
    """The stand-in that an audit fits, and that `command=apply` uses."""

    prefix = "stand_in."
    #: Whether an audit fits one.
    enabled: bool = True
    #: The candidates that it reads; otherwise the open ones, or all if none is open.
    models: list[str] = field(default_factory=list)
    #: The share of prompts of which its intervals must hold every true value.
    coverage: Annotated[float, Share()] = 0.9
    #: For `apply`: an audit's folder, or its stand_in.json.
    path: str | None = None


@dataclass
class MeshSettings(Section):
    """How the work is split over devices."""

    prefix = "mesh."
    #: The devices that share each chunk's tokens; otherwise all that are left.
    data: Annotated[int | None, Between(1)] = None
    #: The devices that share each weight matrix.
    model: Annotated[int, Between(1)] = 1


@dataclass
class DistributedSettings(Section):
    """How several hosts find each other."""

    prefix = "distributed."
    #: Run on several hosts. On Slurm and TPU pods, this is all that is needed.
    enabled: bool = False
    #: `HOST:PORT` of process 0. Given a name it listens on every interface, and given an address
    #: only there.
    coordinator: str | None = None
    #: How many there are.
    processes: int | None = None
    #: This one's number, from 0.
    process_id: int | None = None


@dataclass
class EngineSettings(Section):
    """How local models run."""

    prefix = "engine."
    #: The tokens that go through the model together. Unset, it is 1,024 on a CPU and 8,192 on each
    #: accelerator, halved until it fits.
    chunk: Annotated[int | None, Between(32, 2**20)] = None
    #: `auto` uses a fused kernel if a trial on the device finds it right and faster. `kernel` uses
    #: it even if slower; `blocks` and `plain` never do.
    attention: Annotated[str, OneOf(["auto", "kernel", "blocks", "plain"])] = "auto"


UNITS = ("sentence", "word")
_FEATURES = ("gradients", "patching", "generation", "labels", "subsets", "hf", "experts")
FEATURES = (*_FEATURES, *(f"{feature}_2k" for feature in _FEATURES), "gradients_20k")
COMMANDS = ("check", "rerun", "rerun_subsets", "explain")
WORKLOADS = (*UNITS, "document_2k", "document_8k", "response", "host", *FEATURES, *COMMANDS)
_TRANSFORMERS = ["padded", "kv_reuse", "captum", "autograd", "generate"]
BASELINES = (*_TRANSFORMERS, "llama_cpp", "openvino")


@dataclass
class BenchSettings(Section):
    """What `command=bench` times."""

    prefix = "bench."
    #: Time random weights, with no network: a shape such as `tiny` or `qwen2.5-7b`, or a folder
    #: with a config.json. Otherwise the first of `models` is timed.
    shape: str | None = None
    #: The prompts of `sentence`, and of the other short workloads.
    sentence_prompts: Annotated[int, Between(1, 100_000)] = 12
    #: Those of `word`.
    word_prompts: Annotated[int, Between(1, 100_000)] = 1
    #: How many times each method is timed.
    repeats: Annotated[int, Between(1, 1_000)] = 3
    #: What jaxfid is timed against. `llama_cpp` and `openvino` can be added. `[]` needs no torch.
    baselines: Annotated[list[str], OneOf(BASELINES)] = field(default_factory=_TRANSFORMERS.copy)
    #: Also `document_2k`, `document_8k`, `response`, `host`; the features `gradients`, `patching`,
    #: `generation`, `labels`, `subsets`, `hf` and `experts`, with or without `_2k`;
    #: `gradients_20k`; and the whole commands `check`, `rerun`, `rerun_subsets` and `explain`.
    workloads: Annotated[list[str], OneOf(WORKLOADS)] = field(default_factory=lambda: list(UNITS))
    #: Those of `response`, and of the long workloads.
    document_prompts: Annotated[int, Between(1, 100_000)] = 1
    #: Those of `host`, which times only the Python that feeds a device.
    host_prompts: Annotated[int, Between(1, 1_000_000)] = 600

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.workloads:
            raise JaxfidError("bench.workloads is empty. Choose some, such as [sentence,word].")


@dataclass
class BootstrapSettings(Section):
    """How intervals are made."""

    prefix = "bootstrap."
    #: How often the prompts are resampled.
    resamples: Annotated[int, Between(20, 100_000)] = 1000
    #: Draws them.
    seed: Seed = 0


@dataclass
class IntegratedSettings(Section):
    """When integrated gradients have taken enough steps."""

    prefix = "integrated."
    #: The error allowed in their sum, as a share of the log-odds' range on the path.
    tolerance: Annotated[float, Between(0)] = 0.02
    #: The most gradients for one path.
    max_steps: Annotated[int, Between(9, 10_000)] = 65


@dataclass
class PublishedSettings(Section):
    """The scores that the paper's authors released."""

    prefix = "published."
    #: Their `results` folder; otherwise `$JAXFID_PUBLISHED`.
    path: str | None = None


@dataclass
class SystemPromptSettings(Section):
    """The paper's experiment on system prompts."""

    prefix = "system_prompts."
    #: Run it. `+experiment=system_prompts` sets this.
    enabled: bool = False
    #: A YAML file of prompts, in place of a search by GEPA.
    path: str | None = None
    #: The API model that writes new prompts. The preset names `gpt-5.2`.
    reflector: Any = field(default=None, repr=False)
    #: Its longest reply.
    reflector_max_tokens: Annotated[int, TOKENS] = 4096
    #: The model whose search supplies the candidate prompts; otherwise the target, or the first.
    source: str | None = None
    #: How many are taken: those that cover most of the search's tree of rewrites.
    candidates: Annotated[int, Between(1, 1_000)] = 10
    #: The steps of each model's search.
    steps: Annotated[int, Between(1, 10_000)] = 20
    #: The rows that the reflector sees in a step.
    minibatch: Annotated[int, Between(1, 10_000)] = 20
    #: The hub's split of development rows; otherwise `task.split` with `dev` for `test`. Rows that
    #: are also test rows are left out.
    dev_split: str | None = None
    #: A file of them instead.
    dev_path: str | None = None
    #: Use a random sample of so many.
    dev_limit: Annotated[int | None, Between(1)] = None
    #: The development rows that are kept to choose the best prompt; half at most.
    validation: Annotated[int, Between(1)] = 200
    #: The column that explains a true answer to the reflector.
    feedback: str | None = "reason"
    #: Fixes the split and the search.
    seed: Seed = 0


RUN_COMMANDS = ("explain", "run", "check", "compare", "apply", "bench", "convert", "export")


@dataclass
class Settings(Section):
    #: What to do: one of the commands above.
    command: Annotated[str, OneOf(RUN_COMMANDS)] = "run"
    #: Only show what the command would do and cost. `command=check` sets this.
    check: bool = False
    #: Each is a preset, a hub id, a folder, `hf:ID`, `published:NAME`, an API's model such as
    #: `openai:NAME`, or `{id:...}` with the settings of a model.
    models: list[Any] = field(
        default_factory=lambda: [
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "HuggingFaceTB/SmolLM2-360M-Instruct",
        ],
        repr=False,
    )
    #: The model to be explained. Naming one makes the run an audit.
    target: str | None = None
    #: Several task presets for one report, in place of `task`. `task.limit` applies to each.
    tasks: list[str] = field(default_factory=list)
    #: The tables and plots to make, or `[all]`.
    analyses: list[str] = field(default_factory=lambda: ["heatmaps", "cross", "baselines"])
    #: More to measure: `gradient`, `attention_gradient`, `integrated_gradient`, `patching`, or a
    #: file of your own.
    signals: list[Any] = field(default_factory=list)
    #: Where scores and paid replies are kept between runs.
    store: str = "outputs/store"
    #: Where the tables and the report go; otherwise a new folder in `outputs/`.
    out: str | None = None
    #: `float32`, `bfloat16` or `auto`. Unset, it is `float32` on a CPU and `auto` elsewhere.
    dtype: Annotated[str | None, DTYPES] = None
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
        super().__post_init__()
        self.check |= self.command == "check"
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
class OwnSignalSettings(Section):
    """An entry of `signals` with values of your own, as in `{path:sae.csv,field:text}`."""

    prefix = "signals."
    #: Names its column and metrics; otherwise the file's name does.
    name: str = ""
    #: A CSV, TSV, JSONL or Parquet file. A table or a function from Python has none.
    path: str | None = None
    #: The column of values, if it is not `value` or the signal's name.
    column: str | None = None
    #: Whose values they are, if no column `model` says.
    model: str | None = None
    #: Spans count the characters of this column of the data, and not of the whole message.
    field: str | None = None
    #: `sum`, `mean` or `max` of the spans in a segment. A span counts by the share of its
    #: characters that lie there.
    combine: Annotated[str, OneOf(["sum", "mean", "max"])] = "sum"
    #: The table leaves out zeros, so a segment with no span is 0 and not null.
    sparse: bool = False

    def __post_init__(self) -> None:
        self.name = self.name or re.sub(r"[-. ]", "_", Path(self.path or "").stem)
        super().__post_init__()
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
