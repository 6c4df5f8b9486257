"""Lists of checkpoints, their steps, and fidelity against those steps."""

from dataclasses import replace

import pytest
from scipy import stats
from support.studies import invented

from jaxfid import JaxfidError
from jaxfid.config.model import ModelSettings, expanded, place_in_training
from jaxfid.paper.analyses import catalogue
from jaxfid.study.fidelity import Comparison
from jaxfid.study.notes import method_notes


def places(**entry):
    return {one.name: place_in_training(one) for one in expanded(ModelSettings(**entry))}


def test_revisions_give_their_steps():
    steps = {"step0": 0, "global_step_20": 20, "step140000-tokens294B": 140000, "ckpt-2k": 2000}
    found = places(id="hf:own/model", revisions=[*steps, "main"])
    assert found.pop("hf:own/model@main") == {}
    assert found == {
        f"hf:own/model@{name}": {"series": "own/model", "step": step}
        for name, step in steps.items()
    }


def test_stages_and_runs_that_count_their_own_steps_are_not_joined():
    stages = places(id="own/model", revisions=["stage1-step9000-tokens38B", "stage2-step1000"])
    assert [one["series"] for one in stages.values()] == ["own/model@stage1", "own/model@stage2"]
    for run in ("sft", "dpo"):
        assert places(id=f"own/{run}-step100", name="m")["m"]["series"] == f"own/{run}"


def test_a_star_gives_the_folders_in_the_order_of_their_steps(tmp_path):
    run = tmp_path / "run[1]"
    for step in (1000, 50, 200):
        (run / f"checkpoint-{step}").mkdir(parents=True)
    (run / "checkpoint-7.log").touch()
    wanted = [(f"{run}/checkpoint-{n}", {"series": str(run), "step": n}) for n in (50, 200, 1000)]
    assert list(places(id=f"{run}/checkpoint-*").items()) == wanted
    assert list(places(id="own/base", adapter=f"{run}/checkpoint-*").items()) == wanted
    assert next(iter(places(id=f"hf:{run}/check*", name="ours"))) == "ours@checkpoint-50"
    assert places(id="openai:m", step=3, series="s") == {"openai:m": {"series": "s", "step": 3}}
    for entry, named in [
        ({"id": f"{run}/epoch-*"}, "No folder matches"),
        ({"id": f"{run}/checkpoint-*", "step": 1}, "cannot have one `step`"),
        ({"id": str(run), "revisions": ["a"]}, "has no revisions"),
        ({"id": "openai:m", "revisions": ["a"]}, "does not apply"),
    ]:
        with pytest.raises(JaxfidError, match=named):
            places(**entry)


@pytest.mark.parametrize(
    ("steps", "target", "against", "surrogates"),
    [
        ((300, 100, 200, None), None, 3, [1, 2, 0]),
        ((300, 100, 200, None), 2, 2, [1, 0]),
        ((300, 100, 200, 0), None, 0, [3, 1, 2]),
    ],
    ids=["another model", "the target", "the last checkpoint"],
)
def test_each_checkpoint_is_set_against(steps, target, against, surrogates):
    study = invented(models=4).study
    names, models = list(study.models), {}
    for (name, scores), step in zip(study.models.items(), steps, strict=True):
        details = {} if step is None else {"series": "run", "step": step}
        models[name] = replace(scores, info=replace(scores.info, details=details))
    comparison = Comparison(replace(study, models=models), target and names[target])
    table = catalogue()["training"].run(comparison).table.query("metric == 'pred'")
    assert set(table["target"]) == {names[against]}
    assert table["step"].tolist() == [steps[at] for at in surrogates]
    for value, at in zip(table["value"], surrogates, strict=True):
        pair = [models[names[one]].log_odds for one in (at, against)]
        fit = stats.linregress(*pair, nan_policy="omit")
        assert value == pytest.approx(fit.rvalue**2, abs=1e-4)


def test_checkpoints_that_hold_the_same_weights_are_noted():
    study = invented(models=2).study
    assert not list(method_notes(study, None))
    (first, scores), (second, other) = study.models.items()
    models = {first: scores, second: replace(scores, info=other.info)}
    (note,) = method_notes(replace(study, models=models), None)
    assert note.code == "same_checkpoints" and first in note and second in note
