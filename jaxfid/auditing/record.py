"""evidence.npz: the values behind a verdict, which a later audit is compared with."""

import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.auditing.outcomes import same_labels
from jaxfid.auditing.top import TopSegments
from jaxfid.core import digest
from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.stats.agreement import Series

FILE = "evidence.npz"
_FORMAT_VERSION = 1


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
                **{"level": level, "candidate": name, "metric": one.metric, "value": one.value},
                "arrays": [kept(one.prompt), kept(one.x), kept(one.y)],
                "marks": {key: kept(marks) for key, marks in one.marks.items()},
            }
            for (level, name), one in self.values.items()
        ]
        index = {"format_version": _FORMAT_VERSION, "task": self.task, "target": self.target}
        text = json.dumps(
            index | {"lines": lines, "prompts": self.prompts.to_dict("list")}
        ).encode()
        arrays = dict(numbers.values(), index=np.frombuffer(text, np.uint8))
        np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
        return file.getvalue()


def record_of(top: TopSegments, evidence: pd.DataFrame) -> Record:
    comparison, target, study = top.comparison, top.target, top.comparison.study
    values = {}
    for level, own in evidence.dropna(subset="value").groupby("level", sort=False):
        metric = comparison.metrics[own["metric"].iloc[0]]
        pairs, prompt = [(name, target) for name in own["candidate"]], comparison.prompt_of(metric)
        sides = comparison.sides(metric, pairs)
        for pair, (x, y), value in zip(pairs, sides, own["value"], strict=True):
            if metric.per_prompt:
                marks = {"same_label": same_labels(study, pair)}
            else:
                marks = {"top1": top.hits(pair[0], metric)}
            values[str(level), pair[0]] = Values(metric.name, value, prompt, x, y, marks)
    said = [study.conversations.get(row) for row in study.answers]
    texts = [one and digest([[m.text for m in one.dialogue], list(one.options)]) for one in said]
    prompts = {
        "row": list(study.answers),
        "id": [study.ids.get(row) for row in study.answers],
        "whole": [
            one and digest([one.system, text]) for one, text in zip(said, texts, strict=True)
        ],
        "text": texts,
    }
    return Record(study.task.name, target, pd.DataFrame(prompts, dtype=object), values)


def read_record(folder: str, task: str) -> Record:
    """That of the task, wherever it stood among its run's tasks; or else that of the first."""
    later = Path(folder).expanduser() / f"{task}_{FILE}"
    path = later if later.is_file() else Path(folder).expanduser() / FILE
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
            own = Values(line["metric"], line["value"], prompt, x, y, marks)
            values[line["level"], line["candidate"]] = own
        prompts = pd.DataFrame(index["prompts"], dtype=object)
        return Record(index["task"], index["target"], prompts, values)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise JaxfidError(
            f"Cannot read {path}: {first_line(error)}. Rebuild that audit with command=compare."
        ) from None
