"""Logs whose rows bring their own system messages."""

import numpy as np
import pytest
from scipy.special import log_softmax
from support.made_up import logits, rows
from support.readers import Reader, figure, results_of, text_of

from jaxfid import JaxfidError
from jaxfid.config.settings import TaskSettings
from jaxfid.data.tasks import load_task
from jaxfid.report.plots.drawing import draw

TASK = {"messages": "log", "labels": ["yes", "no"]}


def reader(name, seed):
    return Reader(name, lambda prompt: log_softmax(logits(text_of(prompt), seed)))


def log(*turns):
    return {"log": [{"role": role, "content": text} for role, text in turns]}


def trying(folder, prompts="candidates: [Other.]"):
    (folder / "given.yaml").write_text(prompts)
    return {"enabled": True, "path": str(folder / "given.yaml")}


DOCUMENTS = [log(("system", row["text"]), ("user", "Well?")) for row in rows(12)]


def test_rows_that_differ_in_their_system_message_alone_are_distinct_prompts(tmp_path):
    result = results_of(tmp_path, [reader("a", 1), reader("b", 2)], DOCUMENTS * 2, TASK)
    found = figure(result, "pred")
    assert (found["n"], found["prompts"]) == (24, 12)
    assert found["lo"] <= found["value"] < found["hi"]


def test_other_system_prompts_are_refused_where_each_row_has_its_own(tmp_path):
    with pytest.raises(JaxfidError, match="Rows 0 and 1 open with different system messages"):
        results_of(tmp_path, [reader("a", 1)], DOCUMENTS, TASK, system_prompts=trying(tmp_path))


@pytest.mark.parametrize("opening", [[], ["developer"], ["system", "developer"]])
def test_another_system_prompt_replaces_what_task_system_replaces(opening):
    later = [("user", "Hi."), ("assistant", "Yes?"), ("system", "Be brief."), ("user", "Well?")]
    data = [log(*((role, "Old.") for role in opening), *later) | {"why": "So."}]
    found = load_task(TaskSettings(**TASK, reasoning="why"), data).with_system("New.")
    expected = load_task(TaskSettings(**TASK, reasoning="why", system="New."), data)
    assert list(map(tuple, found.prompts[0].messages)) == [("system", "New."), *later]
    assert (found.prompts, found.fields) == (expected.prompts, expected.fields)


@pytest.mark.filterwarnings("error::UserWarning")
def test_identical_models_have_no_rank_and_are_still_drawn(tmp_path):
    data = [log(("system", "Old."), ("user", row["text"])) for row in rows(12)]

    def twin(name):
        return Reader(name, lambda p: log_softmax(logits(p.user, p.system)))

    prompts = trying(tmp_path, "best: {a: First., b: Second.}")
    result = results_of(tmp_path, [twin("a"), twin("b")], data, TASK, system_prompts=prompts)
    (found,) = (one for one in result.findings if one.analysis.name == "susceptibility")
    assert np.all(found.table["rank"].isna())
    (axes,) = draw(found.table, found.analysis.chart, result.study.names).axes
    assert axes.get_ylim() == (1.5, -0.5)
