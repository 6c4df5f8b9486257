"""report.html: one file with no scripts and no outside resources."""

import base64
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from markupsafe import Markup

from jaxfid.auditing.breakdown import Disagreement
from jaxfid.auditing.sentences import against, share
from jaxfid.records import ROLES
from jaxfid.report.painting import painted
from jaxfid.report.terminal import number
from jaxfid.results import Results
from jaxfid.study.names import short_names
from jaxfid.study.study import Study

#: Pictures beyond this many bytes stay in figures/, so that the page remains easy to send.
_PICTURE_BYTES = 6_000_000


def _share(value: float) -> str:
    return "–" if pd.isna(value) else share(value)


def _example(study: Study, case: Disagreement, target: str) -> dict[str, Any]:
    prompt, own = study.prompts.iloc[case.prompt], study.owner == case.prompt
    names = (target, case.candidate)
    # Each model is painted against its own typical attribution, as the disagreement is measured.
    values = pd.DataFrame({name: study.models[name].attribution for name in names})
    typical = np.sqrt((values**2).mean())
    scales = typical * (values[own] / typical).abs().max().max()
    sides = []
    for name in names:
        scores = study.models[name]
        segments = study.segments.assign(attribution=scores.attribution)[own & study.applies(name)]
        scale = scales[name]
        spans = segments.dropna(subset="start")
        messages: list[tuple[str, Markup]] = [
            (role, painted(prompt[role], spans[spans["role"] == role], scale))
            for role in ROLES
            if pd.notna(prompt[role]) and (role == "user" or role in set(segments["role"]))
        ]
        sides.append(
            {
                "name": name,
                "log_odds": scores.log_odds[case.prompt],
                "scale": scale,
                "messages": messages or [("", _without_text(segments, scale))],
            }
        )
    return {
        "row": prompt["row"],
        "answer": None if pd.isna(prompt["answer"]) else prompt["answer"],
        "sides": sides,
    }


def _without_text(segments: pd.DataFrame, scale: float) -> Markup:
    """Released scores have no text, so each segment stands as its number."""
    labels = [f" {s.role} {s.ordinal + 1} " for s in segments.itertuples()]
    ends = np.cumsum([len(label) for label in labels], dtype=int)
    spans = segments.assign(start=ends - [len(label) for label in labels], end=ends)
    return painted("".join(labels), spans, scale)


def _model_lines(study: Study) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "info": scores.info,
            "prompts": np.isfinite(scores.log_odds).mean(),
            "segments": pd.Series(np.isfinite(scores.attribution[study.applies(name)])).mean(),
            "mass": pd.Series(scores.label_mass).median(),
        }
        for name, scores in study.models.items()
    ]


def report_page(
    results: Sequence[Results],
    pictures: Mapping[tuple[str, str], tuple[str, bytes]],
    manifest: Mapping[str, Any],
) -> str:
    """`pictures` gives the file name and the PNG of each (task, analysis)."""
    sources, room = {}, _PICTURE_BYTES
    for key, (name, png) in pictures.items():
        room -= len(png)
        source = "data:image/png;base64," + base64.b64encode(png).decode() if room >= 0 else None
        sources[key] = {"name": name, "source": source}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    environment.filters |= {"against": against, "share": _share}
    environment.tests["known"] = pd.notna
    environment.globals |= {"example": _example, "model_lines": _model_lines}
    environment.globals["pair_lines"] = lambda result: result.pair_figures.to_dict("records")
    names = {name: None for result in results for name in result.study.models}
    return environment.get_template("report.html").render(
        results=results,
        pictures=sources,
        short=short_names(list(names)),
        manifest=manifest,
        config=json.dumps(manifest["config"], indent=2, ensure_ascii=False),
    )
