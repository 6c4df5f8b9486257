"""A study: every model's scores, aligned to one table of prompts and one of segments."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxfid.config.settings import AblationSettings, BootstrapSettings, TaskSettings
from jaxfid.errors import JaxfidError
from jaxfid.metrics.bootstrap import Weights, resample
from jaxfid.records import Conversation, Signal, log_odds_of
from jaxfid.signals import chosen
from jaxfid.study.names import shown_names
from jaxfid.study.scores import ModelScores

_WITHOUT_LOG_ODDS = {
    "api": "An API lists single tokens: name each label's first token in task.stems, or raise "
    "api.top_k.",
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
    #: With the columns of `plan.SEGMENT_COLUMNS`.
    segments: pd.DataFrame
    models: dict[str, ModelScores] = field(default_factory=dict)
    signals: tuple[Signal, ...] = field(default_factory=chosen)
    #: The columns of `audit.by`.
    groups: pd.DataFrame = field(default_factory=pd.DataFrame)
    skipped: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    data_hash: str | None = None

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
    def cluster(self) -> Int[np.ndarray, " prompts"]:
        """What is resampled as one: a prompt, with any rows that repeat it."""
        numbers: dict[object, int] = {}
        dialogues = {row: one.dialogue for row, one in self.conversations.items()}
        names = [dialogues.get(row, row) for row in self.answers]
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
                "label_mass": pd.Series(scores.label_mass).median(),
            }
            for name, scores in self.models.items()
        }
        return pd.DataFrame.from_dict(lines, orient="index")

    def require_log_odds(self) -> None:
        """A run in which a model never gave both labels has failed, whatever it wrote."""
        for name, scores in self.models.items():
            final = scores.reach and scores.reach.final
            if self.task.labels and not final and np.isnan(scores.log_odds).all():
                advice = _WITHOUT_LOG_ODDS.get(
                    scores.info.details.get("kind", ""), "It must give a value for every label."
                )
                raise JaxfidError(f"{name} gave log-odds for no prompt. {advice}")

    def prompt_table(self) -> pd.DataFrame:
        """The lines of prompts.parquet."""
        tables = []
        for name, scores in self.models.items():
            table = self.prompts.assign(
                model=name,
                log_odds=scores.log_odds,
                label_mass=scores.label_mass,
                log_odds_bounded=log_odds_of(scores.prediction("bounded")),
            )
            if self.task.labels:
                table = table.join(self._by_label("log_prob_", scores.prediction(), table.index))
            tables.append(table)
        return self._joined(tables)

    def segment_table(self) -> pd.DataFrame:
        """The lines of segments.parquet."""
        tables, places = [], self.segments.drop(columns=["turn", "field"])
        for name, scores in self.models.items():
            measured = {"attribution": scores.attribution}
            measured |= {one.name: scores.signal(one) for one in self.signals if one.metric}
            measured["attribution_bounded"] = log_odds_of(scores.response("bounded"))
            table = places.assign(model=name, **measured)
            if self.task.pairwise:
                table = table.join(self._by_label("change_", scores.response(), table.index))
            tables.append(table[self.applies(name)])
        return self._joined(tables)

    def _by_label(
        self, prefix: str, values: Float[np.ndarray, "rows labels"], index: pd.Index
    ) -> pd.DataFrame:
        return pd.DataFrame(values, index, [prefix + label for label in self.task.labels])

    def _joined(self, tables: list[pd.DataFrame]) -> pd.DataFrame:
        table = pd.concat(tables, ignore_index=True)
        table.insert(0, "model", table.pop("model"))
        return table.assign(task=self.task.name)
