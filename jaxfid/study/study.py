"""A study: every model's scores, aligned to one table of prompts and one of segments."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from pandas.api.extensions import ExtensionArray

from jaxfid.config.model import PROVIDERS
from jaxfid.config.settings import AblationSettings, BootstrapSettings, Settings, TaskSettings
from jaxfid.core import Conversation, Facts, ModelInfo, Signal, digest
from jaxfid.core.errors import JaxfidError
from jaxfid.core.objective import Objective, Occurrence, PerPrompt
from jaxfid.data.copies import distinct_prompts
from jaxfid.signals import chosen
from jaxfid.signals.gradients import CHANGE, GAP, INTEGRATED, PATCHING, STEPS
from jaxfid.signals.outputs import ANSWERS, CHANGES, LABEL_COUNTS, SENTENCE_LOG_PROBS, UNLABELLED
from jaxfid.stats.bootstrap import Weights, resample
from jaxfid.stats.sampled import Scale
from jaxfid.study.scores import UNBOUND, Effects, ModelScores, Values

_WITHOUT_LOG_ODDS = {
    "api": "An API lists single tokens: name each label's first token in task.stems, or raise "
    "api.top_k. api.readout=path reads longer labels, and api.readout=sample reads any.",
    "local": "The notes say why. If its values are not finite, check its weights, or try "
    "dtype=float32.",
}


@dataclass(frozen=True, kw_only=True)
class Study:
    """`answers` and `conversations` are keyed by data row. Released scores alone have no
    conversations, and their lines of `segments` have no text."""

    task: TaskSettings
    ablation: AblationSettings
    bootstrap: BootstrapSettings
    answers: Mapping[int, str | None]
    conversations: Mapping[int, Conversation]
    #: With the columns of `variant.SEGMENT_COLUMNS`.
    segments: pd.DataFrame
    models: dict[str, ModelScores] = field(default_factory=dict)
    #: Every model is read by it. By default it is the task's.
    objective: Objective = UNBOUND
    signals: tuple[Signal, ...] = field(default_factory=lambda: chosen(Settings()))
    #: The columns of `audit.by`.
    groups: pd.DataFrame = field(default_factory=pd.DataFrame)
    skipped: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    data_hash: str | None = None
    #: From `task.id`, by data row.
    ids: Mapping[int, str] = field(default_factory=dict)
    #: The sentences of each row's response.
    response_spans: Mapping[int, Sequence[tuple[int, int]]] = field(default_factory=dict)
    #: The rows whose generated text was stopped before its end.
    cut_short: Collection[int] = ()

    def __post_init__(self) -> None:
        objective = self.objective
        if objective is UNBOUND:
            objective = self.task.objective.for_prompts(list(self.conversations.values()))
        models = {
            name: scores if scores.objective is objective else replace(scores, objective=objective)
            for name, scores in self.models.items()
        }
        object.__setattr__(self, "objective", objective)
        object.__setattr__(self, "models", models)

    # The same scores, read otherwise.

    def read_by(self, objective: Objective) -> "Study":
        return replace(self, objective=objective)

    def on_labels(self, chosen: PerPrompt) -> "Study":
        """Every model is read on each prompt's label of that index, against the rest."""
        return self.read_by(self.objective.as_choice(chosen))

    def on_choice_of(self, target: str | None) -> "Study":
        """With more than two labels, on the one that the target chose. Otherwise as it is.

        Fidelity compares all pairs of labels at once, but a reader of one prompt needs one number
        a segment, and the first label against the second is seldom the decision that was made.
        """
        if not (self.objective.pairwise and self.models):
            return self
        return self.on_labels(self.models[self.chooser(target)].choice)

    def chooser(self, target: str | None) -> str:
        """The model whose likeliest label every model is asked about."""
        return target if target is not None and target in self.models else next(iter(self.models))

    # Prompts, segments and sentences.

    @cached_property
    def prompts(self) -> pd.DataFrame:
        """Row, system, user and answer."""
        return pd.DataFrame(
            {
                "row": list(self.answers),
                "system": _texts(prompt and prompt.system for prompt in self.asked),
                "user": _texts(prompt and prompt.user for prompt in self.asked),
                "answer": _texts(self.answers.values()),
            }
        )

    @cached_property
    def asked(self) -> list[Conversation | None]:
        """Each prompt's conversation, where it is known."""
        return [self.conversations.get(row) for row in self.answers]

    @cached_property
    def owner(self) -> Int[np.ndarray, " segments"]:
        """The index of each segment's prompt."""
        return pd.Index(self.prompts["row"]).get_indexer(self.segments["row"])

    @cached_property
    def sentences(self) -> pd.DataFrame:
        """A line for each sentence of each response: its prompt's index, number, span and text."""
        lines = [
            (prompt, number, start, end, (self.conversations[row].completion or "")[start:end])
            for prompt, row in enumerate(self.answers)
            for number, (start, end) in enumerate(self.response_spans.get(row, ()))
        ]
        columns = {"prompt": int, "sentence": int, "start": int, "end": int, "text": "string"}
        return pd.DataFrame(lines, columns=list(columns)).astype(columns)

    @cached_property
    def links(self) -> pd.DataFrame:
        """The lines of `sentences`, each once for every `segment` of its prompt."""
        segments = pd.DataFrame({"prompt": self.owner, "segment": range(len(self.owner))})
        return self.sentences.merge(segments, on="prompt")

    @cached_property
    def cluster(self) -> Int[np.ndarray, " prompts"]:
        """What is resampled, and held out, as one: a prompt with its copies and near-copies."""
        if None in self.asked:
            return np.arange(len(self.answers))
        scores = (model.prediction() for model in self.models.values() if not model.sampled)
        return np.array(distinct_prompts([self.conversations[row] for row in self.answers], scores))

    @cached_property
    def weights(self) -> Weights:
        """The same resamples serve every statistic, so that differences are paired."""
        return resample(self.cluster.max() + 1, self.bootstrap.resamples, self.bootstrap.seed)

    @property
    def fitted(self) -> bool:
        """Whether attributions come from a fit, and no segment was edited alone."""
        return self.ablation.method == "subsets" and not self.segments.empty

    # One model's values.

    def applies(self, name: str) -> Bool[np.ndarray, " segments"]:
        """The segments that belong to a model."""
        mask = self.models[name].mask
        return mask.own if mask else np.ones(len(self.segments), bool)

    def offered(self, name: str, signal: Signal) -> Bool[np.ndarray, " rows"]:
        """The prompts or segments for which a model could have given a signal."""
        if signal.on == "prompt":
            return np.ones(len(self.answers), bool)
        if signal.is_own:
            return self.segments["start"].notna().to_numpy()
        if mask := self.models[name].mask:
            return mask.read if signal.on == "segment" else mask.edited
        return self.applies(name)

    def sources(self, name: str) -> Float[np.ndarray, " links"]:
        return self.by_link(self.models[name])

    def by_link(self, scores: ModelScores) -> Float[np.ndarray, " links"]:
        """A model's attribution for each of `links`; NaN if it scores no single tokens."""
        if self.links.empty or not scores.has(SENTENCE_LOG_PROBS):
            return np.full(len(self.links), np.nan)
        return scores.sources()[self.links["segment"], self.links["sentence"]]

    def fit_quality(self, name: str) -> PerPrompt:
        by_row = self.models[name].fit_quality if self.fitted else {}
        return np.array([by_row.get(row, np.nan) for row in self.answers])

    def confidence(self, name: str) -> PerPrompt:
        scores = self.models[name]
        return self.objective.confidence(scores.prediction(), scores.log_odds, self.asked)

    def correctness(self, name: str) -> PerPrompt:
        return self.is_right(self.models[name].choice)

    def is_right(self, choice: PerPrompt) -> PerPrompt:
        """1 or 0 for each prompt; NaN with no answer, or with no label listed."""
        index = {label: number for number, label in enumerate(self.task.labels)}
        truth = self.prompts["answer"].map(index).to_numpy(float, na_value=np.nan)
        return np.where(np.isnan(truth + choice), np.nan, truth == choice)

    @cached_property
    def overview(self) -> pd.DataFrame:
        """A line for each model: the shares that have a value, and its typical values."""
        lines = {}
        for name, scores in self.models.items():
            prompts, segments = np.isfinite(scores.log_odds), np.isfinite(scores.attribution)
            if scores.sampled:
                prompts, variants = np.split(scores.counts.usable, [len(self.answers)])
                segments = prompts[self.owner] & variants
            lines[name] = {
                "prompts": prompts.mean(),
                "segments": pd.Series(segments[self.applies(name)]).mean(),
                "log_odds": pd.Series(scores.log_odds).mean(),
                "label_mass": pd.Series(scores.label_mass).median(),
                "fit": pd.Series(self.fit_quality(name)).median(),
            }
        return pd.DataFrame.from_dict(lines, orient="index")

    def require_log_odds(self) -> None:
        """A run in which a model never gave both labels has failed, whatever it wrote."""
        for name, scores in self.models.items():
            if scores.final or not np.isnan(scores.log_odds).all():
                continue
            if scores.sampled:
                if scores.counts.labelled.any():
                    continue
                raise JaxfidError(f"No reply of {name} gave a label. The notes show what it said.")
            if self.objective.by_sentence:
                raise JaxfidError(f"{name} scored no response. The notes say why.")
            if self.task.labels:
                advice = _WITHOUT_LOG_ODDS.get(
                    scores.info.facts.kind, "It must give a value for every label."
                )
                raise JaxfidError(f"{name} gave log-odds for no prompt. {advice}")

    # What people call its models, rows and labels.

    @property
    def names(self) -> dict[str, str]:
        """What sentences, tables and figures call each model."""
        return shown_names({name: scores.info for name, scores in self.models.items()})

    def row_name(self, row: int) -> str:
        return self.ids.get(row, str(row))

    def row_ids(self, rows: Iterable[int]) -> ExtensionArray:
        return _texts(self.ids.get(row) for row in rows)

    def with_ids(self, table: pd.DataFrame, rows: str = "row") -> pd.DataFrame:
        """For tables that have the column only where the task has ids."""
        return table.assign(id=self.row_ids(table[rows].tolist())) if self.ids else table

    @property
    def skipped_rows(self) -> list[str]:
        """Each in words, with its reason."""
        return [f"row {self.row_name(row)} ({reason})" for row, reason in self.skipped.items()]

    def label_text(self, row: int, label: str) -> str:
        """A row's own option in place of the name of its position."""
        if not self.objective.options:
            return label
        return self.conversations[row].options[self.task.labels.index(label)]

    def label_names(self, places: PerPrompt) -> ExtensionArray:
        """Each prompt's label of that index, as text."""
        labels = self.task.labels
        indices = np.where(np.isfinite(places) & bool(labels), places, -1).astype(int)
        return _texts(
            self.label_text(row, labels[index]) if index >= 0 else None
            for row, index in zip(self.answers, indices.tolist(), strict=True)
        )

    @property
    def answer_texts(self) -> ExtensionArray:
        return _texts(label and self.label_text(row, label) for row, label in self.answers.items())

    # Its tables. New columns go last, so that the old keep their places.

    def prompt_table(self) -> pd.DataFrame:
        """The lines of prompts.parquet."""
        prompts, said = self.prompts.assign(answer=self.answer_texts), self._what_was_said()
        ids, tables = self.row_ids(self.answers), []
        for name, scores in self.models.items():
            table = prompts.assign(
                log_odds=scores.log_odds,
                label_mass=scores.label_mass,
                log_odds_bounded=scores.value("bounded"),
            )
            if self.task.labels:
                table = table.join(self._by_label("log_prob_", scores.prediction()))
            table = self._marked(name, table, ids).assign(
                messages=said["messages"], chosen=self.label_names(scores.choice)
            )
            if self.objective.chosen is not None:
                table["explained"] = self.label_names(self.objective.chosen)
            if self.objective.column:
                table[self.objective.column] = scores.log_odds
            if self.fitted:
                table["fit_r2"] = self.fit_quality(name)
            table = table.join(said.drop(columns="messages"))
            if scores.sampled:
                table = table.join(self._counts(scores.original))
                table[ANSWERS.name] = self._smoothed(scores)[: len(table)]
            tables.append(table)
        return pd.concat(tables, ignore_index=True)

    def segment_table(self, target: str | None = None) -> pd.DataFrame:
        """The lines of segments.parquet. Attributions are those that the pages show."""
        origin, shown = self.segments.loc[:, "turn":], self.on_choice_of(target)
        ids, tables = self.row_ids(self.segments["row"].tolist()), []
        for name, scores in self.models.items():
            measured = {"attribution": shown.models[name].attribution}
            measured |= {s.name: scores.signal(s) for s in self.signals if s.metric}
            measured["attribution_bounded"] = shown.models[name].effect("bounded")
            table = self.segments.drop(columns=origin.columns).assign(**measured)
            if self.objective.pairwise:
                table = table.join(self._by_label("change_", scores.response()))
            table = self._marked(name, table, ids).join(origin)
            if scores.sampled:
                table = table.join(self._counts(scores.edited))
                before, after = np.split(self._smoothed(scores), [len(self.answers)])
                table[CHANGES.name] = before[self.owner] - after
            if isinstance(self.objective, Occurrence):
                table = table.assign(**Effects.of_event(scores, self.owner)._asdict())
            if INTEGRATED in self.signals:
                table = table.assign(**{s.name: scores.signal(s) for s in (CHANGE, GAP, STEPS)})
            if PATCHING in self.signals:
                restored = scores.by_segment(PATCHING)
                lists = [row.tolist() if np.isfinite(row).any() else None for row in restored]
                table[PATCHING.name] = pd.Series(lists, table.index, object)
            if self.objective.pairwise and (label := shown.objective.chosen) is not None:
                if scores.sampled:  # Its `sampled_change` is of its own commonest label.
                    answered = scores.counts.labelled[: len(label)] > 0
                    label = np.where(answered, scores.counts.explained(self.objective), np.nan)
                table["explained"] = self.label_names(label).take(self.owner)
            tables.append(table[self.applies(name)])
        return _joined(tables)

    def source_table(self) -> pd.DataFrame:
        """The lines of sources.parquet."""
        links = self.links
        segments = self.segments.iloc[links["segment"]].reset_index(drop=True)
        sentences = links[["start", "end", "text"]].add_prefix("sentence_")
        ids, tables = self.row_ids(segments["row"].tolist()), []
        for name, scores in self.models.items():
            log_probs = np.full(len(links), np.nan)
            if scores.has(SENTENCE_LOG_PROBS):
                log_probs = scores.by_prompt(SENTENCE_LOG_PROBS)[links["prompt"], links["sentence"]]
            table = segments[["row"]].join([links["sentence"], sentences])
            table = table.assign(sentence_log_prob=log_probs).join(segments.drop(columns="row"))
            tables.append(self._marked(name, table.assign(attribution=self.sources(name)), ids))
        return _joined(tables)

    def _what_was_said(self) -> pd.DataFrame:
        """The conversation, and those parts of a reply that the task has."""
        task, prompts = self.task, self.asked
        messages = (p and _json([message.as_openai() for message in p.messages]) for p in prompts)
        table = pd.DataFrame({"messages": _texts(messages)})
        if task.prefill or task.has_reasoning:
            table["prefill"] = _texts(p and p.prefill for p in prompts)
        if task.has_reasoning:
            table["reasoning"] = _texts(p and p.prefill[: p.reasoning_end] for p in prompts)
        if self.objective.options:
            table["options"] = _texts(p and _json(p.options) for p in prompts)
        if self.objective.by_sentence:
            table["response"] = _texts(p and p.completion for p in prompts)
        if task.response_model or task.reasoning_model:
            table["cut_short"] = [row in self.cut_short for row in self.answers]
        if any(p and p.tools for p in prompts):
            tools = (p and _json([tool.as_openai() for tool in p.tools]) for p in prompts)
            table["tools"] = _texts(tools)
        return table

    def _smoothed(self, scores: ModelScores) -> Float[np.ndarray, " variants"]:
        """A sampled model's counts as one number for each prompt, and then each edited variant."""
        replies = scores.counts.compared(self.objective)
        values = Scale(replies.depth, self.objective.worth).of_counts(replies.counts).values
        label = replies.explained(self.objective)
        return values[np.arange(len(values)), np.r_[label, label[scores.owner]]]

    def _counts(self, values: Values) -> pd.DataFrame:
        """How many replies gave each label, and none."""
        table = self._by_label("count_", values[LABEL_COUNTS.name])
        return table.assign(unlabelled=values[UNLABELLED.name][:, 0]).astype("Int64")

    def _by_label(self, prefix: str, values: Float[np.ndarray, "rows labels"]) -> pd.DataFrame:
        return pd.DataFrame(values, columns=[prefix + label for label in self.task.labels])

    def _marked(self, model: str, table: pd.DataFrame, ids: ExtensionArray) -> pd.DataFrame:
        """With the columns that tell whose lines these are."""
        table = table.assign(task=self.task.name, id=ids)
        table.insert(0, "model", model)
        return table


def _joined(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """The models' lines. Whichever model comes first, the newest columns stay last."""
    table, last = pd.concat(tables, ignore_index=True), {"explained": 1, "block": 2}
    return table[sorted(table.columns, key=lambda column: last.get(column, 0))]


def _json(content: object) -> str:
    return json.dumps(content, ensure_ascii=False)


def _texts(texts: Iterable[object]) -> ExtensionArray:
    return pd.array(list(texts), "string")


# What people and files call a study's models.


def short_names(names: Sequence[str], whole: Collection[str] = ()) -> dict[str, str]:
    """Names without their owner or provider, where that keeps them apart, except those `whole`."""
    bare = {name: re.sub(f"^({'|'.join(PROVIDERS)}):", "", name) for name in names}
    ends = {name: name if name in whole else PurePath(bare[name]).name or name for name in names}
    taken = Counter(ends.values())
    return {name: end if taken[end] == 1 else name for name, end in ends.items()}


def shown_names(infos: Mapping[str, ModelInfo]) -> dict[str, str]:
    """An id is shortened, and a name that the user gave stays whole."""

    def is_id(name: str, facts: Facts) -> bool:
        if facts.kind == "published":
            return name.startswith("published:")
        return name in (facts.id, facts.adapter, f"{facts.provider}:{facts.model}")

    given = [name for name, info in infos.items() if not is_id(name, info.facts)]
    return {name: escaped(short) for name, short in short_names(list(infos), given).items()}


def file_names(names: Sequence[str]) -> dict[str, str]:
    """Short names that are safe in a path."""
    safe = {name: re.sub(r"[^\w.-]+", "_", short) for name, short in short_names(names).items()}
    taken = Counter(safe.values())
    return {n: file if taken[file] == 1 else f"{file}_{digest(n)[:6]}" for n, file in safe.items()}


def escaped(text: str) -> str:
    """What would not show, or would move other text, is written as Python writes it."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
