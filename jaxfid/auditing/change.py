"""`audit.earlier`: evidence.npz, and each statistic against that of an earlier audit."""

import io
import json
import math
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.auditing.decision import signed_root
from jaxfid.auditing.levels import Level, same_labels
from jaxfid.auditing.top import TopSegments
from jaxfid.core import digest
from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.signals.outputs import SAMPLED_ATTR, SAMPLED_PRED
from jaxfid.stats.agreement import Series, agree, present
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.stats.shares import Estimate, paired_difference, paired_gain
from jaxfid.study.study import Study

EVIDENCE = "evidence.npz"
_FORMAT_VERSION = 1
#: Scores that are run again differ by rounding, which is no change.
_ROUNDING = 1e-4

#: Why two statistics were not compared.
Obstacle = Literal["other task", "absent", "sampled", "few prompts", "constant"]


class Values(NamedTuple):
    """A candidate's at one level. `prompt` says which prompt each row of `x` and `y` is of.
    `marks` give each prompt's part in a share, by the share's name."""

    metric: str
    value: float
    prompt: Int[np.ndarray, " rows"]
    x: Series
    y: Series
    marks: dict[str, Float[np.ndarray, " prompts"]]


@dataclass(frozen=True)
class Record:
    """`prompts` has row, id, and hashes of the `whole` prompt and of its `text` without the system
    prompt, which is often what changed. `values` go by level and candidate."""

    task: str
    target: str
    prompts: pd.DataFrame
    values: dict[tuple[str, str], Values]

    def to_bytes(self) -> bytes:
        """Arrays, and one JSON text that says what each is. A shared array is kept once."""
        numbers: dict[int, tuple[str, np.ndarray]] = {}

        def kept(array: np.ndarray) -> str:
            return numbers.setdefault(id(array), (str(len(numbers)), array))[0]

        lines = [
            {
                "level": level,
                "candidate": name,
                "metric": values.metric,
                "value": values.value,
                "arrays": [kept(values.prompt), kept(values.x), kept(values.y)],
                "marks": {key: kept(marks) for key, marks in values.marks.items()},
            }
            for (level, name), values in self.values.items()
        ]
        index = {"format_version": _FORMAT_VERSION, "task": self.task, "target": self.target}
        index_text = json.dumps(index | {"lines": lines, "prompts": self.prompts.to_dict("list")})
        arrays = dict(numbers.values(), index=np.frombuffer(index_text.encode(), np.uint8))
        np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
        return file.getvalue()


class Difference(NamedTuple):
    """`statistic` is fidelity, top1 or same_label. `gain` is today's less the `earlier` one."""

    level: str
    candidate: str
    earlier_candidate: str | None
    statistic: str = "fidelity"
    earlier: float = math.nan
    gain: Estimate = Estimate()
    obstacle: Obstacle | None = None

    @property
    def now(self) -> float:
        return self.earlier + self.gain.value

    @property
    def trend(self) -> Literal["better", "worse", "unclear"] | None:
        if self.obstacle:
            return None
        if abs(self.gain.value) <= _ROUNDING:
            return "unclear"
        return "better" if self.gain.lo > 0 else "worse" if self.gain.hi < 0 else "unclear"


class Change(NamedTuple):
    earlier: Record
    now: Record
    #: The column of `Record.prompts` by which they were paired.
    matched_by: str
    #: Whether no prompt reads as it did then.
    reworded: bool
    differences: list[Difference]


def make_record(top: TopSegments, levels: Sequence[Level]) -> Record:
    comparison, target, study = top.comparison, top.target, top.comparison.study
    values = {}
    for level in (level for level in levels if level.measured):
        metric, prompt = level.metric, comparison.prompt_of(level.metric)
        sides = comparison.sides(metric, [(candidate.name, target) for candidate in level.measured])
        for candidate, (x, y) in zip(level.measured, sides, strict=True):
            name = candidate.name
            if metric.per_prompt:
                marks = {"same_label": same_labels(study, (name, target))}
            else:
                marks = {"top1": top.hits(name, metric)}
            values[level.name, name] = Values(metric.name, candidate.value, prompt, x, y, marks)
    chats = [study.conversations.get(row) for row in study.answers]
    texts = [
        chat and digest([[m.text for m in chat.dialogue], list(chat.options)]) for chat in chats
    ]
    prompts = {
        "row": list(study.answers),
        "id": [study.ids.get(row) for row in study.answers],
        "whole": [
            chat and digest([chat.system, text]) for chat, text in zip(chats, texts, strict=True)
        ],
        "text": texts,
    }
    return Record(study.task.name, target, pd.DataFrame(prompts, dtype=object), values)


def read_record(folder: str, task: str) -> Record:
    """That of the task, wherever it stood among its run's tasks; or else that of the first."""
    later = Path(folder).expanduser() / f"{task}_{EVIDENCE}"
    path = later if later.is_file() else Path(folder).expanduser() / EVIDENCE
    if not path.is_file():
        raise JaxfidError(
            f"audit.earlier must be the output folder of an audit, and there is no {path}. If an "
            "older jaxfid wrote that folder, rebuild it from the store with command=compare."
        )
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        index = json.loads(arrays["index"].tobytes())
        if index["format_version"] != _FORMAT_VERSION:
            raise ValueError(f"its format is {index['format_version']}")
        values = {}
        for line in index["lines"]:
            prompt, x, y = (arrays[name] for name in line["arrays"])
            marks = {key: arrays[name] for key, name in line["marks"].items()}
            key = line["level"], line["candidate"]
            values[key] = Values(line["metric"], line["value"], prompt, x, y, marks)
        prompts = pd.DataFrame(index["prompts"], dtype=object)
        return Record(index["task"], index["target"], prompts, values)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise JaxfidError(
            f"Cannot read {path}: {first_line(error)}. Rebuild that audit with command=compare."
        ) from None


def change_since(earlier: Record, now: Record, study: Study) -> Change:
    """Both audits are resampled by the same prompts, so that the luck of the rows cancels."""
    by_text, partners = _shared_text(earlier.prompts, now.prompts), _partners(earlier, now)
    # A changed template changes every text, and then only the rows' numbers are left.
    key = "id" if _share_any(earlier.prompts, now.prompts, "id") else by_text or "row"
    places, differences = _places(earlier.prompts, now.prompts, key), []
    for (level, name), values in now.values.items():
        blank = Difference(level, name, partners.get(name))
        before = earlier.values.get((level, partners.get(name, name)))
        # Any two tasks have row numbers in common, and many have ids.
        if earlier.task != now.task and not by_text:
            differences.append(blank._replace(obstacle="other task"))
        elif before is None or before.metric != values.metric or before.x.ndim != values.x.ndim:
            differences.append(blank._replace(obstacle="absent"))
        else:
            differences += _differences(blank, before, values, places, study)
    reworded = bool(now.prompts["text"].notna().any()) and not by_text
    return Change(earlier, now, key, reworded, differences)


def _shared_text(earlier: pd.DataFrame, now: pd.DataFrame) -> str | None:
    """The column by whose text some prompts match. Rows may all ask the same, of documents in
    their system prompts, and then only the whole tells them apart."""
    telling = all(side["text"].nunique() == side["whole"].nunique() for side in (earlier, now))
    key = "text" if telling else "whole"
    return key if _share_any(earlier, now, key) else None


def _share_any(earlier: pd.DataFrame, now: pd.DataFrame, key: str) -> bool:
    return bool(earlier[key].dropna().isin(now[key].dropna()).any())


def _places(earlier: pd.DataFrame, now: pd.DataFrame, key: str) -> Int[np.ndarray, " earlier"]:
    """The index of each earlier prompt among today's, or -1. Repeats are matched in order."""

    def keys(prompts: pd.DataFrame) -> pd.MultiIndex:
        texts = prompts[key].astype(str).fillna("")
        return pd.MultiIndex.from_arrays([texts, texts.groupby(texts).cumcount()])

    return np.where(earlier[key].notna(), keys(now).get_indexer(keys(earlier)), -1)


def _partners(earlier: Record, now: Record) -> dict[str, str]:
    """Each candidate's earlier self. If just one came and one went, it took that one's place."""
    old, new = ({name for _, name in side.values} for side in (earlier, now))
    partners = {name: name for name in old & new}
    if len(old - new) == len(new - old) == 1:
        partners[(new - old).pop()] = (old - new).pop()
    return partners


def _differences(
    blank: Difference,
    before: Values,
    now: Values,
    places: Int[np.ndarray, " earlier"],
    study: Study,
) -> Iterator[Difference]:
    def compared(statistic: str, earlier: float, gain: Estimate) -> Difference:
        few, constant = gain.prompts < FEWEST_PROMPTS, math.isnan(gain.value)
        if few or constant:
            obstacle: Obstacle = "few prompts" if few else "constant"
            gain = Estimate(prompts=gain.prompts)
            return blank._replace(statistic=statistic, gain=gain, obstacle=obstacle)
        return blank._replace(statistic=statistic, earlier=earlier, gain=gain)

    count, sides = len(study.answers), [(before, places[before.prompt]), (now, now.prompt)]
    usable = [present(side.x) & present(side.y) & (prompt >= 0) for side, prompt in sides]
    held = [np.isin(range(count), p[rows]) for (_, p), rows in zip(sides, usable, strict=True)]
    both, draws = held[0] & held[1], []
    for (side, prompt), rows in zip(sides, usable, strict=True):
        at = rows & both[prompt]
        root = signed_root(
            agree([(side.x[at], side.y[at])], study.cluster[prompt[at]], study.weights)
        )
        # With its sign, or a candidate that turned against the target would look no worse.
        draws.append((root * np.abs(root))[0])
    if now.metric in (SAMPLED_PRED.name, SAMPLED_ATTR.name):
        yield blank._replace(obstacle="sampled")
    else:
        prompts = len(np.unique(study.cluster[both]))
        yield compared("fidelity", draws[0][0], paired_difference(draws[1] - draws[0], prompts))
    for statistic, marks in now.marks.items():
        old = np.full(count, np.nan)
        old[places[places >= 0]] = before.marks[statistic][places >= 0]
        if (gain := paired_gain(marks, old, study.cluster, study.weights)).prompts:
            yield compared(statistic, old[np.isfinite(old + marks)].mean(), gain)
