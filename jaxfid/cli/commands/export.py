"""`command=export`: stored scores in the TSV layout of the authors' release.

`seg_idx` counts the system prompt's segments and then the user's, for every column, as in
their API files. The added columns `role`, `ordinal` and `count` say so outright.
"""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd

from jaxfid.data.segmenters import segmenter_for
from jaxfid.data.tasks import readout_of
from jaxfid.errors import JaxfidError
from jaxfid.records import SPELLINGS, Readout
from jaxfid.released.read import SYSTEM_SEGMENTS, token_name
from jaxfid.report.files import inert
from jaxfid.store.atomic import write_bytes
from jaxfid.study.names import file_names
from jaxfid.study.study import SEGMENT_SIGNALS, Study
from jaxfid.workspace import Workspace

#: The release's names for labels, where they are not the task's.
_LABEL_NAMES = {"winogrande": {"1": "option 1", "2": "option 2"}}


def main(workspace: Workspace, out: Path) -> None:
    for task in workspace.tasks():
        study = workspace.study(task, workspace.plan(task))
        if not task.labels and study.segments.empty:
            raise JaxfidError(
                "The authors' layout holds a completion's score only beside an ablation, and "
                f"{task.name} has none. Read prompts.parquet, or run with ablation.unit=word."
            )
        folder = out / task.name / study.ablation.unit
        for name, stem in file_names(list(study.models)).items():
            lines = _segment_lines(study, name)
            tables = {"segment": lines}
            if task.labels:
                tables["tokens"] = _token_lines(study, name, lines, readout_of(task))
            for kind, table in tables.items():
                text = inert(table).to_csv(sep="\t", index=False)
                write_bytes(
                    folder / f"{stem}_{kind}.tsv.gz", gzip.compress(text.encode(), 3, mtime=0)
                )
        print(f"Exported {len(study.models)} models to {folder}")


def _segment_lines(study: Study, name: str) -> pd.DataFrame:
    scores, segments, owner = study.models[name], study.segments, study.owner
    if scores.info.details.get("kind") == "published":
        system = SYSTEM_SEGMENTS.get(study.task.name, {}).get(study.ablation.unit, 0)
    else:
        system = len(list(segmenter_for(study.ablation)(study.task.system or "")))
    own = study.applies(name)
    in_user = segments["role"] == "user"
    user = segments["count"].where(in_user & own).groupby(segments["row"]).transform("max")
    if study.prompts["user"].notna().all() and user.isna().any():
        split = segmenter_for(study.ablation)
        counts = np.array([len(list(split(text))) for text in study.prompts["user"]])
        user = user.fillna(pd.Series(counts[owner]))
    lines = pd.DataFrame(
        {
            "prompt_idx": segments["row"],
            "answer": _answers(study)[owner],
            "seg_idx": segments["ordinal"] + system * in_user.astype(int),
            "n_segments": (system + user).astype("Int64"),
        }
    )
    if not study.task.labels:
        lines["orig_completion_logprob"] = scores.log_odds[owner]
        lines["ablated_completion_logprob"] = scores.edited["log_probs"][:, 0]
    if "delta_norm" in scores.edited:
        for signal in SEGMENT_SIGNALS[2:]:
            lines[signal] = scores.signal(signal)
        norm = scores.signal("delta_norm")
        known = "direction_norm" in scores.edited
        lines["w_norm"] = scores.signal("direction_norm") if known else 1.0
        lines["delta_norm_postnorm"] = norm
        along = np.where(norm == 0, 0, scores.signal("alignment") * norm * lines["w_norm"])
        lines["w_dot_delta_z_postnorm"] = along
    if "projection" in scores.edited:
        lines["w_dot_z_orig_postnorm"] = scores.original["projection"][owner, 0]
        lines["w_dot_z_pert_postnorm"] = scores.signal("projection")
    return pd.concat([lines, segments[["role", "ordinal", "count"]]], axis=1)[own]


def _answers(study: Study) -> np.ndarray:
    """As the data set writes them, which is what the release holds."""
    task = study.task
    written = dict(zip(task.labels, task.answer_values, strict=False))
    if task.name == "boolq":
        written = {"true": "True", "false": "False"}
    return study.prompts["answer"].replace(written).to_numpy(object, na_value=None)


def _token_lines(study: Study, name: str, lines: pd.DataFrame, readout: Readout) -> pd.DataFrame:
    scores = study.models[name]
    log_probs = np.concatenate(
        [scores.original["log_probs"], scores.edited["log_probs"][lines.index]]
    )
    keys = pd.concat(
        [
            pd.DataFrame({"prompt_idx": study.prompts["row"], "seg_idx": None, "kind": "orig"}),
            lines[["prompt_idx", "seg_idx"]].assign(kind="ablated"),
        ]
    ).astype({"seg_idx": "Int64"})
    variants, slots = np.nonzero(np.isfinite(log_probs))
    renamed = _LABEL_NAMES.get(study.task.name, {})
    labels = np.array([renamed.get(label, label) for label in readout.labels], object)
    tokens = np.array(
        [text and token_name(text) for own in readout.spellings for text in own], object
    )
    if scores.info.details.get("whole_names"):
        tokens[::SPELLINGS] = readout.labels
    table = keys.iloc[variants].assign(
        label=labels[slots // SPELLINGS], token=tokens[slots], logprob=log_probs[variants, slots]
    )
    return table.sort_values("prompt_idx", kind="stable")
