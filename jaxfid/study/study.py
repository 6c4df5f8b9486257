"""A study: every model's scores, aligned to one table of prompts and one of segments."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxfid.config.settings import AblationSettings, BootstrapSettings, Settings, TaskSettings
from jaxfid.core import Conversation, Signal
from jaxfid.core.errors import JaxfidError
from jaxfid.signals import chosen
from jaxfid.stats.bootstrap import Weights, resample
from jaxfid.study import tables
from jaxfid.study.names import shown_names
from jaxfid.study.responses import SENTENCE_LOG_PROBS
from jaxfid.study.scores import ModelScores, Reading

_WITHOUT_LOG_ODDS = {
    "api": "An API lists single tokens: name each label's first token in task.stems, or raise "
    "api.top_k. api.readout=path reads longer labels, and api.readout=sample reads any.",
    "local": "Its values are not finite: check its weights, or try dtype=float32.",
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

    @cached_property
    def prompts(self) -> pd.DataFrame:
        """Row, system, user and answer."""
        known = [self.conversations.get(row) for row in self.answers]
        return pd.DataFrame(
            {
                "row": list(self.answers),
                "system": pd.array([one and one.system for one in known], "string"),
                "user": pd.array([one and one.user for one in known], "string"),
                "answer": pd.array(list(self.answers.values()), "string"),
            }
        )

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

    def sources(self, name: str, reading: Reading = "listed") -> Float[np.ndarray, " links"]:
        """A model's attribution for each of `links`; NaN if it scores no single tokens."""
        scores, links = self.models[name], self.links
        if links.empty or not scores.has(SENTENCE_LOG_PROBS):
            return np.full(len(links), np.nan)
        return scores.sources(reading)[links["segment"], links["sentence"]]

    @property
    def fitted(self) -> bool:
        """Whether attributions come from a fit, and no segment was edited alone."""
        return self.ablation.method == "subsets" and not self.segments.empty

    def fit_quality(self, name: str) -> Float[np.ndarray, " prompts"]:
        found = self.models[name].fit_quality if self.fitted else {}
        return np.array([found.get(row, np.nan) for row in self.answers])

    def label_mass(self, name: str) -> Float[np.ndarray, " prompts"]:
        """A response has no labels."""
        mass = self.models[name].label_mass
        return np.full_like(mass, np.nan) if self.task.has_response else mass

    def row_name(self, row: int) -> str:
        return self.ids.get(row, str(row))

    @property
    def skipped_rows(self) -> list[str]:
        """Each in words, with its reason."""
        return [f"row {self.row_name(row)} ({reason})" for row, reason in self.skipped.items()]

    def label_text(self, row: int, label: str) -> str:
        """A row's own option in place of the name of its position."""
        if not self.task.options:
            return label
        return self.conversations[row].options[self.task.labels.index(label)]

    @cached_property
    def cluster(self) -> Int[np.ndarray, " prompts"]:
        """What is resampled as one: a prompt, with any rows that repeat it."""
        numbers: dict[object, int] = {}
        questions = {row: one.question for row, one in self.conversations.items()}
        names = [questions.get(row, row) for row in self.answers]
        return np.array([numbers.setdefault(name, len(numbers)) for name in names])

    @cached_property
    def weights(self) -> Weights:
        """The same resamples serve every figure, so that differences are paired."""
        return resample(self.cluster.max() + 1, self.bootstrap.resamples, self.bootstrap.seed)

    @property
    def names(self) -> dict[str, str]:
        """What sentences, tables and figures call each model."""
        return shown_names({name: scores.info for name, scores in self.models.items()})

    def applies(self, name: str) -> Bool[np.ndarray, " segments"]:
        """The segments that belong to a model."""
        reach = self.models[name].reach
        return reach.own if reach else np.ones(len(self.segments), bool)

    def offered(self, name: str, signal: Signal) -> Bool[np.ndarray, " rows"]:
        """The prompts or segments for which a model could have given a signal."""
        if signal.on == "prompt":
            return np.ones(len(self.answers), bool)
        if signal.is_own:
            return self.segments["start"].notna().to_numpy()
        if reach := self.models[name].reach:
            return reach.read if signal.on == "segment" else reach.edited
        return self.applies(name)

    @cached_property
    def overview(self) -> pd.DataFrame:
        """A line for each model: the shares that have a value, and its typical values."""
        lines = {
            name: {
                "prompts": np.isfinite(scores.log_odds).mean(),
                "segments": pd.Series(np.isfinite(scores.attribution[self.applies(name)])).mean(),
                "log_odds": pd.Series(scores.log_odds).mean(),
                "label_mass": pd.Series(self.label_mass(name)).median(),
                "fit": pd.Series(self.fit_quality(name)).median(),
            }
            for name, scores in self.models.items()
        }
        for name, scores in self.models.items():
            if scores.sampled:
                before, after = np.split(scores.tally.usable, [len(self.answers)])
                edits = (
                    np.zeros(1) if self.fitted else (before[self.owner] & after)[self.applies(name)]
                )
                lines[name] |= {"prompts": before.mean(), "segments": pd.Series(edits).mean()}
        return pd.DataFrame.from_dict(lines, orient="index")

    def require_log_odds(self) -> None:
        """A run in which a model never gave both labels has failed, whatever it wrote."""
        for name, scores in self.models.items():
            final = scores.reach and scores.reach.final
            if final or not np.isnan(scores.log_odds).all():
                continue
            if scores.sampled:
                if scores.tally.labelled.any():
                    continue
                raise JaxfidError(f"No reply of {name} gave a label. The notes show what it said.")
            if self.task.has_response:
                raise JaxfidError(f"{name} scored no response. The notes say why.")
            if self.task.labels:
                advice = _WITHOUT_LOG_ODDS.get(
                    scores.info.details.get("kind", ""), "It must give a value for every label."
                )
                raise JaxfidError(f"{name} gave log-odds for no prompt. {advice}")

    def prompt_table(self) -> pd.DataFrame:
        """The lines of prompts.parquet."""
        return tables.prompt_table(self)

    def segment_table(self) -> pd.DataFrame:
        """The lines of segments.parquet."""
        return tables.segment_table(self)

    def source_table(self) -> pd.DataFrame:
        """The lines of sources.parquet."""
        return tables.source_table(self)
