"""A report of several tasks."""

import re
from dataclasses import replace

import pandas as pd
import pytest
from support.studies import invented

from jaxfid.config.settings import Settings
from jaxfid.paper.analyses import chosen
from jaxfid.paper.analyses.base import Finding
from jaxfid.report.files import write_results
from jaxfid.report.folder import OutputFolder
from jaxfid.report.results import analyse

TASKS = ["boolq", "winogrande"]
MANIFEST = {key: {} for key in ("models", "failures", "versions", "plugged_in", "config")}


def write(folder, tasks, target=None):
    studies = [invented(task, prompts=30 + 5 * at).study for at, task in enumerate(tasks)]
    results = [analyse(study, [], Settings(target=target)) for study in studies]
    undrawn = [Finding(chosen(["heatmaps"])[0], None, {}, "drawing is slow")]
    results = [replace(result, findings=undrawn) for result in results]
    write_results(OutputFolder(folder), results, MANIFEST | {"created": "today"})
    return (folder / "report.html").read_text()


def test_it_opens_with_all_tasks_side_by_side_and_the_claims(tmp_path):
    page = write(tmp_path, TASKS, target="model-2-of-a-long-name")
    opening, contents, _ = re.split("</?nav", page)
    assert re.findall('<h2[^>]* id="([^"]+)"', opening) == [
        *("verdicts", "fidelity-across-the-tasks", "the-paper-s-claims")
    ]
    assert "models scored" not in opening

    pairs = pd.read_csv(tmp_path / "fidelity.csv").query("metric == 'pred' and statistic == 'r2'")
    medians = pairs.groupby("task")["value"].median()[TASKS].tolist()
    line = opening.split('<td class="text">F_pred')[1].split("</tr>")[0]
    shown = [float(one) for one in re.findall(r'">([\d.]+) <span', line)]
    assert shown == pytest.approx(medians, abs=0.005)
    assert all(f"{one:.2f}" in (tmp_path / "tasks.tex").read_text() for one in medians)

    anchors = re.findall(r' id="([^"]+)"', page)
    assert len(anchors) == len(set(anchors))
    headings = re.findall(r'class="(?:part|section)" id="([^"]+)"', page)
    assert re.findall(r'href="#([^"]+)"', contents) == headings
    assert 'href="winogrande_explore.html"' in (tmp_path / "explore.html").read_text()

    write(tmp_path, TASKS[:1])
    left = {path.name for path in tmp_path.iterdir()}
    assert not [name for name in left if re.search("winogrande|verdict|top|evidence", name)]
