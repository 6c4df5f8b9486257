"""A study: every model's scores, aligned to one table of prompts and one of segments."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.config.settings import AblationSettings, BootstrapSettings, TaskSettings
from jaxfid.errors import JaxfidError
from jaxfid.metrics.bootstrap import Weights, resample
from jaxfid.records import SPELLINGS, ModelInfo, label_totals, log_odds_of

#: How labels are read: as listed, with unlisted ones at their bound, from a repeated call,
#: or by the one token of the label as given.
Reading = Literal["listed", "bounded", "repeat", "one_token"]
Values = dict[str, Float[np.ndarray, "rows width"]]

SEGMENT_SIGNALS = (
    "delta_norm",
    "alignment",
    "attention_mean",
    "attention_max",
    "attention_rollout",
)


@dataclass(frozen=True)
class ModelScores:
    """Raw values for each prompt and each segment; `owner` gives a segment's prompt."""

    info: ModelInfo
    original: Values
    edited: Values
    owner: Int[np.ndarray, " segments"]
    unembedding: dict[str, np.ndarray] | None = None
    _totals: dict[Reading, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def prediction(self, reading: Reading = "listed") -> Float[np.ndarray, "prompts labels"]:
        """Each label's log-probability."""
        return self._read(reading)[0]

    def response(self, reading: Reading = "listed") -> Float[np.ndarray, "segments labels"]:
        """How much of each label's log-probability a segment's edit takes away."""
        original, edited = self._read(reading)
        if "original_log_probs" in self.edited and reading != "repeat":
            # The original as the edit's own pass scored it, so that a resumed run's rounding
            # never enters a difference.
            return _totals({"log_probs": self.edited["original_log_probs"]}, reading) - edited
        return original[self.owner] - edited

    @cached_property
    def log_odds(self) -> Float[np.ndarray, " prompts"]:
        return log_odds_of(self.prediction())

    @cached_property
    def attribution(self) -> Float[np.ndarray, " segments"]:
        return log_odds_of(self.response())

    @cached_property
    def label_mass(self) -> Float[np.ndarray, " prompts"]:
        return np.exp(label_totals(self.prediction()))

    @cached_property
    def choice(self) -> Float[np.ndarray, " prompts"]:
        """The index of the likeliest label. One that missed the top K is not it."""
        totals = self.prediction()
        best = np.nan_to_num(totals, nan=-np.inf).argmax(1)
        return np.where(np.isnan(totals).all(1), np.nan, best)

    def signal(self, name: str) -> Float[np.ndarray, " segments"]:
        """One of `SEGMENT_SIGNALS`; all NaN for a model that has no such thing."""
        if name not in self.edited:
            return np.full(len(self.owner), np.nan)
        return self.edited[name][:, 0].astype(float)

    def change(self, name: str) -> Float[np.ndarray, "segments width"]:
        return self.original[name][self.owner] - self.edited[name]

    def _read(self, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
        if reading not in self._totals:
            both = (self.original, self.edited)
            totals = (
                self._bounded() if reading == "bounded" else [_totals(v, reading) for v in both]
            )
            self._totals[reading] = (totals[0], totals[1])
        return self._totals[reading]

    def _bounded(self) -> list[np.ndarray]:
        listed = self._read("listed")
        # A label that is never listed may be several tokens long, and then has no such bound.
        seen = np.isfinite(np.concatenate(listed)).any(0)
        bounded = []
        for totals, values in zip(listed, (self.original, self.edited), strict=True):
            anchored = np.isfinite(totals).any(1, keepdims=True)
            floor = values.get("floor", np.nan)
            bounded.append(np.where(np.isnan(totals) & anchored & seen, floor, totals))
        return bounded


def _totals(values: Values, reading: Reading) -> Float[np.ndarray, "rows labels"]:
    flat = values["log_probs"]
    if reading == "repeat":
        flat = values.get("repeat_log_probs", np.full_like(flat, np.nan))
    table = flat.reshape(len(flat), flat.shape[1] // SPELLINGS, SPELLINGS).astype(float)
    return table[..., 0] if reading == "one_token" else label_totals(table)


@dataclass(frozen=True)
class Study:
    """`prompts` has row, system, user and answer. `segments` has row, role, ordinal, count,
    start, end and text. Text is null where only released scores supply a line."""

    task: TaskSettings
    ablation: AblationSettings
    bootstrap: BootstrapSettings
    prompts: pd.DataFrame
    segments: pd.DataFrame
    models: dict[str, ModelScores]
    groups: pd.DataFrame
    skipped: dict[int, str]
    notes: list[str]
    data_hash: str | None

    @cached_property
    def owner(self) -> Int[np.ndarray, " segments"]:
        return pd.Index(self.prompts["row"]).get_indexer(self.segments["row"])

    @cached_property
    def cluster(self) -> Int[np.ndarray, " prompts"]:
        """What is resampled as one: a prompt, with any rows that repeat it."""
        texts = self.prompts["user"].fillna("\0" + self.prompts["row"].astype(str))
        return pd.factorize(texts)[0]

    @cached_property
    def weights(self) -> Weights:
        """The same resamples serve every figure, so that differences are paired."""
        return resample(self.cluster.max() + 1, self.bootstrap.resamples, self.bootstrap.seed)

    def require_log_odds(self) -> None:
        """A run in which a model never gave both labels has failed, whatever it wrote."""
        for name, scores in self.models.items():
            released = scores.info.details.get("kind") == "published"
            if self.task.labels and not released and np.isnan(scores.log_odds).all():
                raise JaxfidError(
                    f"{name} gave log-odds for no prompt. An API lists single tokens: name each "
                    "label's first token in task.stems, or raise api.top_k."
                )

    def prompt_table(self) -> pd.DataFrame:
        tables = []
        for name, scores in self.models.items():
            totals = zip(self.task.labels, scores.prediction().T, strict=False)
            tables.append(
                self.prompts.assign(
                    model=name,
                    log_odds=scores.log_odds,
                    label_mass=scores.label_mass,
                    log_odds_bounded=log_odds_of(scores.prediction("bounded")),
                    **{f"log_prob_{label}": total for label, total in totals},
                )
            )
        return self._joined(tables)

    def segment_table(self) -> pd.DataFrame:
        tables = []
        for name, scores in self.models.items():
            measured = {"attribution": scores.attribution}
            measured |= {signal: scores.signal(signal) for signal in SEGMENT_SIGNALS}
            measured["attribution_bounded"] = log_odds_of(scores.response("bounded"))
            if self.task.pairwise:
                changes = zip(self.task.labels, scores.response().T, strict=True)
                measured |= {f"change_{label}": change for label, change in changes}
            table = self.segments.assign(model=name, **measured)
            tables.append(table[self.applies(name)])
        return self._joined(tables)

    def applies(self, name: str) -> np.ndarray:
        """The segments that belong to a model. Released runs differ in how they cut a row."""
        scores = self.models[name]
        if "released" in scores.edited:
            return scores.edited["released"][:, 0] == 1
        return self.segments["text"].notna().to_numpy()

    def _joined(self, tables: list[pd.DataFrame]) -> pd.DataFrame:
        table = pd.concat(tables, ignore_index=True)
        table.insert(0, "model", table.pop("model"))
        return table.assign(task=self.task.name)
