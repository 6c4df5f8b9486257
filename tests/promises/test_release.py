"""A program written against a release keeps working, and its store keeps its keys.

`release1.json` was read off version 1.0.0, and `release2.json` off 1.1.0. Never regenerate them:
a later release adds a file.
"""

import json
import math
import shutil
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from support import surface
from support.api_servers import KEY, ApiServer

import jaxfid
from jaxfid import Edit, FunctionScorer, Job, ModelInfo, Prompt, Readout, Score, Scorer
from jaxfid.bench.timing import Line
from jaxfid.config.api import ApiSettings, BudgetSettings
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.scorers.remote.budget import Budget
from jaxfid.scorers.remote.scorer import RemoteScorer
from jaxfid.store.store import Store

FORMAT_1 = Path(__file__).parent.parent / "stores" / "format1"
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
#: Keys that have changed since, on purpose.
CHANGED_KEYS = {"bench.units", "bench.workloads", "bench.baselines", "stand_in.precision"}

every_release = pytest.mark.parametrize("release", surface.RELEASES.values(), ids=surface.RELEASES)


def accepts_every_call(now, then):
    """Old parameters keep their place, name and default, and new ones are optional."""
    positional = [one for one in then if one[1] == "POSITIONAL_OR_KEYWORD"]
    added = [one for one in now if one not in then]
    return (
        now[: len(positional)] == positional
        and all(one in now for one in then)
        and all(default is not None or kind in VARIADIC for _, kind, default in added)
    )


@pytest.fixture
def examples(tmp_path):
    model = FunctionScorer("m", lambda prompt: {"a": -1.0, "b": -1.0 - len(prompt.user)})
    options = {"labels": ["a", "b"], "unit": "word", "store": tmp_path}
    scores = jaxfid.score(model, ["One two", "Six"], analyses=["scaling"], **options)
    explanations = jaxfid.explain([model], "One two", **options)
    return [scores.analyses["scaling"], explanations, jaxfid.Conversation([("user", "a")])]


@every_release
def test_public_names_and_their_arguments(release, examples):
    found = surface.signatures(examples)
    assert release["signatures"].keys() - found.keys() == set()
    for name, then in release["signatures"].items():
        assert then is None or accepts_every_call(found[name], then), name


def test_the_check_of_arguments_can_fail():
    then = surface.parameters(lambda a, b=1: None)
    assert accepts_every_call(surface.parameters(lambda a, b=1, c=2: None), then)
    for now in (lambda a: 0, lambda b, a=1: 0, lambda a, b=2: 0, lambda a, b=1, *, c: 0):
        assert not accepts_every_call(surface.parameters(now), then)


def test_the_options_of_a_call(tmp_path):
    found = jaxfid.score(
        FunctionScorer("m", lambda prompt: {"a": -1.0, "b": -1.0 - len(prompt.system)}),
        [{"q": "One two", "truth": "a"}],
        task="custom",
        labels=["a", "b"],
        template="{q}",
        system="Be brief",
        answer="truth",
        unit="word",
        scope="system",
        segmenter=None,
        intervention=None,
        store=tmp_path,
        settings={"task.limit": 1},
    )
    assert found.segments["attribution"].tolist() == [2, 6]


@every_release
def test_config_keys_and_their_defaults(release):
    found = surface.config_keys()
    then = {key: value for key, value in release["config"].items() if key not in CHANGED_KEYS}
    assert {key: found.get(key, "gone") for key in then} == then


@every_release
def test_presets_and_what_they_set(release):
    found = surface.presets()
    for name, then in release["presets"].items():
        now = {key: found[name].get(key, "gone") for key in then}
        if now.get("notice", "gone") != "gone":  # Its words follow the vendor's news.
            now["notice"] = then["notice"]
        assert now == then, name


@every_release
def test_commands(release):
    # The first release's file does not list them.
    first = ["run", "check", "compare", "bench", "convert", "export"]
    for command in release.get("commands", first):
        assert Settings(command=command).command == command


def test_the_columns_of_the_benchmark():
    surface.assert_columns({"bench.csv": [one.name for one in fields(Line)]}, "bench")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "more"),
    [
        ("audit", ["analyses=[all]", "target=openai:mock"]),
        ("export", ["command=export"]),
        # Claims need an analysis, and one that these models cannot supply costs no plot.
        ("claims", ["analyses=[scaling]"]),
    ],
)
def test_the_files_and_columns_of_stored_scores(run, more, cli, tmp_path):
    store = shutil.copytree(FORMAT_1 / "store", tmp_path / "store")
    arguments = json.loads((FORMAT_1 / "arguments.json").read_text())
    arguments += ["command=compare", f"store={store}", f"task.path={FORMAT_1 / 'rows.jsonl'}"]
    out = cli(*arguments, "bootstrap.resamples=20", *more).out
    surface.assert_columns(surface.columns(out), run)


def test_the_files_and_columns_of_the_system_prompt_experiment(cli, monkeypatch):
    def respond(call):
        tilt = math.sin(len(call.system) * len(call.body["model"]) * sum(call.user.encode()))
        return call.listing([("yes", -1.5 + tilt / 2), ("no", -1.5), ("maybe", -2 - tilt / 2)])

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    rows = [{"text": f"Row {row}.", "truth": ["yes", "no"][row % 2]} for row in range(5)]
    Path("rows.json").write_text(json.dumps(rows))
    Path("given.yaml").write_text("candidates: [Be brief.]\nbest: {a: Be kind., bb: Be very fair.}")
    with ApiServer(respond) as server:
        run = cli(
            *("+experiment=system_prompts", "system_prompts.path=given.yaml", "task=custom"),
            *("task.path=rows.json", "task.template={text}", "task.labels=[yes,no,maybe]"),
            *("task.system=Judge.", "task.answer=truth", "ablation.unit=sentence"),
            *("models=[openai:a,openai:bb]", f"api.base_url={server.url}/v1", "api.repeat=true"),
            *("analyses=[accuracy,histograms]", "bootstrap.resamples=20"),
        )
    surface.assert_columns(surface.columns(run.out), "system_prompts")


class ReleasedScorer:
    """Uses all that the protocol of version 1.0.0 hands to a scorer, and defines no more."""

    name = "mine"

    def __init__(self):
        self.calls = []

    def fingerprint(self):
        return "mine-1"

    def prepare(self, jobs, readout):
        self.calls.append("prepare")
        assert (readout.labels, readout.stems, readout.variants) == (("yes", "no"), (), True)
        assert readout.extras == frozenset() and readout.spellings[0][:3] == ["yes", None, "Yes"]

    def score(self, jobs, readout):
        self.calls.append("score")
        for job in jobs:
            assert job.variants == (None, *job.edits)
            assert job.prompt == Prompt("Be brief.", job.prompt.user, None)
            for edit in job.variants:
                prompt = job.prompt.edited(edit)
                if edit is not None:
                    assert edit == Edit(edit.role, edit.start, edit.end, "")
                    text = job.prompt.message(edit.role)
                    text = text[: edit.start] + edit.replacement + text[edit.end :]
                    assert prompt == replace(job.prompt, **{edit.role: text})
                if not prompt.user:
                    yield Score(job.prompt, edit, status="unanswered", note="nothing is left")
                    continue
                table = readout.empty_log_probs()
                assert table.shape == (2, 12)
                table[:, 0] = [-0.5, -1 - len(prompt.system) - len(prompt.user)]
                yield Score(prompt=job.prompt, edit=edit, values={"log_probs": table})

    def describe(self, readout):
        return ModelInfo("mine", True, 1e6, True, ("a note",), {"kind": "mine"})

    def close(self):
        self.calls.append("close")


def test_a_scorer_written_to_the_released_protocol(tmp_path):
    scorer, options = ReleasedScorer(), {"labels": ["yes", "no"], "system": "Be brief."}
    options |= {"unit": "word", "scope": "all", "store": tmp_path}
    assert isinstance(scorer, Scorer)
    with pytest.warns(UserWarning, match="a note|nothing is left"):
        first, again = (jaxfid.score(scorer, ["a bcd", "z"], **options) for _ in range(2))
    for found in (first, again):
        np.testing.assert_array_equal(found.prompts["log_odds"], [14.5, 10.5])
        np.testing.assert_array_equal(found.segments["attribution"], [2, 7, 1, 4, 2, 7, np.nan])
    assert scorer.calls[:3] == ["prepare", "score", "close"]
    assert scorer.calls.count("score") == 1
    assert Job(Prompt(None, "a")).variants == (None,)


def store_keys(folder):
    prompt, readout = Prompt("Be brief.", "Café 🙂. Two."), Readout(("yes", "no"))
    store, budget = Store(folder / "store"), Budget(BudgetSettings())

    def remote(name, **api):
        api = ApiSettings(base_url="http://127.0.0.1:9/v1", **api)
        return RemoteScorer(ModelSettings(name), api, store, budget)

    def request(name, prompt):
        return remote(name).client.provider.request(prompt, 1, "top_k").key

    return {
        "prompt": prompt.key(),
        "no system": Prompt(None, "a").key(),
        "empty system": Prompt("", "a").key(),
        "completion": Prompt(None, "a", "b").key(),
        "deletion": prompt.key(Edit("user", 0, 8)),
        "replacement": prompt.key(Edit("system", 3, 8, "kind")),
        "labels": readout.key,
        "stems": Readout(("entailment", "neutral"), ("ent", "neutral"), False).key,
        "no labels": Readout().key,
        "shelf": store.scores("fingerprint", readout).folder.name,
        "function": FunctionScorer("m", dict, "1").fingerprint(),
        "openai": remote("openai:m").asking,
        "gemini": remote("gemini:m", top_k=5, repeat=True, extra={"seed": 1}).asking,
        "endpoint": remote("openai:m").client.folder.name,
        "openai request": request("openai:m", prompt),
        "openai request, empty system": request("openai:m", Prompt("", "a")),
        "gemini request": request("gemini:m", prompt),
        "gemini request, empty system": request("gemini:m", Prompt("", "a")),
    }


def test_store_keys_and_fingerprints(tmp_path):
    """Corrections have raised the methods since. Stored scores are still found by the first."""
    # Scores of weights are found by the model's settings, as the test of stored scores shows.
    keys = surface.RELEASES["release1"]["keys"]
    assert store_keys(tmp_path) == {name: keys[name] for name in keys if "local" not in name}
