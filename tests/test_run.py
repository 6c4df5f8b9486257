"""The stages of a run, one by one, on a conversation and on an estimator of its own."""

import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest

from jaxfid import Capabilities, Conversation, FunctionScorer, JaxfidError
from jaxfid.config.settings import AblationSettings, Settings, TaskSettings
from jaxfid.data.plan import make_plan
from jaxfid.data.variants import Design
from jaxfid.report.folder import OutputFolder
from jaxfid.run import Run
from jaxfid.study.workspace import Workspace

WORTH = {"a": 1.0, "b": 2.0, "c": 4.0, "d": 8.0}
CHAT = Conversation([("system", "a"), ("user", "b a"), ("assistant", "d"), ("user", "c d a")])


def additive(prompt):
    words = " ".join(text for _, text in prompt.messages).split()
    return {"yes": -1.0, "no": -1 - sum(WORTH[word] for word in words)}


class OfPrompts(FunctionScorer):
    capabilities = Capabilities()


def planned(folder, *scorers, **settings):
    task = TaskSettings(template="{text}", labels=["yes", "no"])
    settings = Settings(task=task, store=str(folder), analyses=[], **settings)
    settings.ablation = AblationSettings("word")
    run = Run(Workspace(settings, models=scorers), records=["a b c", "d c b a"])
    (work,) = run.plan()
    return run, work


def with_chat(work):
    task = replace(work.plan.task, prompts=work.plan.task.prompts | {1: CHAT}, fields={})
    return replace(work, plan=make_plan(task, work.plan.ablation))


def test_every_user_turn_of_a_conversation_gets_its_attributions(tmp_path):
    scorers = FunctionScorer("m", additive), FunctionScorer("n", additive)
    run, work = planned(tmp_path, *scorers, target="n")
    study = run.collector.collect(with_chat(work))
    assert study.segments["turn"].tolist() == [0, 0, 0, 1, 1, 3, 3, 3]
    assert study.models["m"].attribution.tolist() == [1, 2, 4, 2, 1, 4, 8, 1]
    run.write(OutputFolder(tmp_path / "out"), [run.analyse(study)])
    assert '<div class="quiet">assistant</div>' in (tmp_path / "out" / "report.html").read_text()


def test_a_scorer_of_prompts_is_never_handed_a_longer_conversation(tmp_path):
    run, work = planned(tmp_path, OfPrompts("m", lambda _: pytest.fail("it was called")))
    with pytest.raises(JaxfidError, match=r"Capabilities\(conversations=True\)"):
        run.collector.collect(with_chat(work))


@dataclass
class Solved:
    """Attributions by least squares, from the segments that each variant deletes."""

    deleted: np.ndarray

    def attributions(self, drops):
        return np.linalg.lstsq(self.deleted, drops)[0]

    def alone(self, values):
        return np.full((self.deleted.shape[1], values.shape[1]), np.nan)


def in_pairs(rows, edits):
    pairs = [(i, j) for j in range(len(rows)) for i in range(j) if rows[i] == rows[j]]
    deleted = np.array([np.isin(range(len(rows)), pair) for pair in pairs], float)
    variants = [(edits[i], edits[j]) for i, j in pairs]
    return Design([rows[i] for i, _ in pairs], variants, Solved(deleted))


def test_an_estimator_turns_variants_of_several_edits_into_attributions(tmp_path):
    run, work = planned(tmp_path, FunctionScorer("m", additive))
    work = replace(work, plan=replace(work.plan, method=in_pairs))
    assert [len(job.edits) for job in work.jobs] == [3, 6]
    segments = run.collector.collect(work).segment_table()
    np.testing.assert_allclose(segments["attribution"], [1, 2, 4, 8, 4, 2, 1])


WITHOUT_RELEASED_SCORES = """
import sys
import jaxfid
from jaxfid.cli import check, commands

models = [jaxfid.FunctionScorer(n, lambda p: {"a": -len(p.user) / 9, "b": -1}) for n in "mn"]
rows = [f"Row {row} is here. It is {'very ' * row}fine." for row in range(6)]
jaxfid.audit(models[:1], rows, target=models[1], labels=["a", "b"], analyses=[], out="out")
print(*sys.modules)
"""


@pytest.mark.slow
def test_a_run_with_no_released_scores_never_imports_their_code(tmp_path):
    command = [sys.executable, "-c", WITHOUT_RELEASED_SCORES]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out" / "report.html").exists()
    imported = set(done.stdout.split())
    assert "jaxfid.run" in imported
    assert not imported & {"jaxfid.paper.released", "jaxfid.paper.system_prompts"}
    analyses = {name.rpartition(".")[2] for name in imported if "paper.analyses." in name}
    assert analyses <= {"base", "charts", "claims"}
