"""jaxfid replaces and deletes only what it wrote, and refuses before any work."""

import os
import random
import time

import pandas as pd
import pytest
from support.api_servers import ApiServer, answering

import jaxfid
from jaxfid import FunctionScorer, JaxfidError
from jaxfid.report import folder
from jaxfid.report.folder import RECORD, OutputFolder
from jaxfid.runtime import devices

ROWS = [{"user": f"Row {row} is here. It is fine.", "ok": "yes"} for row in range(6)]


def snapshot(root):
    paths = (path for path in root.rglob("*") if path.is_file() and path.name != RECORD)
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def put(path, content=b"mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    later = time.time() + 5
    os.utime(path, (later, later))


class Runs:
    """Runs into one folder, and counts what is scored."""

    def __init__(self, root):
        self.root, self.out, self.scored, self.stores = root, root / "out", 0, 0

    def __call__(self, data=ROWS, audit=False, prompts=None, **settings):
        def model(name):
            def score(prompt):
                self.scored += 1
                return {"yes": -1 - random.Random(f"{name}{prompt}").random(), "no": -2.0}

            return FunctionScorer(name, score)

        self.scored, self.stores = 0, self.stores + 1
        settings = {"analyses": [], "bootstrap.resamples": 20} | settings
        if prompts:
            put(prompts, b"best: {a: Be brief., b: Be kind.}")
            settings["system_prompts"] = {"enabled": True, "path": str(prompts)}
        options = {"labels": ["yes", "no"], "template": "{user}", "settings": settings}
        options |= {"out": self.out, "store": self.root / f"store{self.stores}"}
        if audit:
            return jaxfid.audit([model("a")], data, target=model("b"), **options)
        return jaxfid.compare([model("a"), model("b")], data, **options)

    def is_refused(self, message, **arguments):
        before = snapshot(self.out)
        with pytest.raises(JaxfidError, match=message):
            self(**arguments)
        return self.scored == 0 and snapshot(self.out) == before


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "jaxfid.report.plots.drawing.render", lambda *_: {"png": b"png", "pdf": b"pdf"}
    )
    return Runs(tmp_path)


@pytest.mark.parametrize(
    "name",
    ["prompts.parquet", "breakdown.csv", "figures/scatter.png", "manifest.json", "figures"],
)
def test_a_users_file_in_the_way_stops_the_run_before_any_work(run, name):
    put(run.out / name)
    assert run.is_refused(f"holds {name}, which jaxfid did not", audit=True, analyses=["scatter"])


def test_a_link_or_a_folder_in_the_way_stops_the_run(run):
    (run.out / "report.html").mkdir(parents=True)
    (run.out / "fidelity.csv").symlink_to(run.root / "absent")
    assert run.is_refused("holds fidelity.csv, report.html")


@pytest.mark.slow
def test_old_files_go_and_the_users_stay(run):
    run(audit=True, analyses=["heatmaps"], prompts=run.root / "given.yaml")
    assert {"conditions.parquet", "figures/voice_transplant.csv"} <= snapshot(run.out).keys()
    mine = {"notes.txt": b"a", "figures/scatter.png": b"b", "breakdown.csv": b"c"}
    for name, content in mine.items():
        put(run.out / name, content)
    run()
    left = snapshot(run.out)
    assert {name: left.pop(name) for name in mine} == mine
    assert sorted(left) == [
        *("explore.html", "fidelity.csv", "manifest.json", "prompts.parquet", "report.html"),
        "segments.parquet",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fidelity.csv", "figures/heatmaps.png"])
def test_a_file_that_the_user_has_changed_is_theirs(run, name):
    run(analyses=["heatmaps"])
    put(run.out / name, (run.out / name).read_bytes() + b"my remark\n")
    assert run.is_refused(f"holds {name}", analyses=["heatmaps"])


def test_what_a_killed_run_left_goes_too(run):
    for name in ("verdict.json", "anli_explore.html", "recurring.csv", "bench.csv"):
        OutputFolder(run.out).write(name, b"listed by no manifest")
    run()
    left = [name for name, content in snapshot(run.out).items() if b"by no manifest" in content]
    assert left == ["bench.csv"]


def test_a_folder_with_no_record_is_the_users(run):
    run()
    (run.out / RECORD).unlink()
    assert run.is_refused("which jaxfid did not write")


@pytest.mark.slow
def test_a_runs_own_input_is_never_replaced_or_deleted(run):
    run(prompts=run.root / "given.yaml")
    assert run.is_refused("This run reads prompts.parquet", data=run.out / "prompts.parquet")
    before = (conditions := run.out / "conditions.parquet").read_bytes()
    with pytest.warns(UserWarning, match="repeat an earlier prompt"):
        run(data=conditions)
    assert conditions.read_bytes() == before


def test_the_experiments_files_are_reserved_before_any_work(run):
    run(prompts=run.root / "given.yaml")
    for name in [name for name in snapshot(run.out) if name.endswith((".csv", ".parquet"))]:
        kept = (run.out / name).read_bytes()
        put(run.out / name)
        assert run.is_refused(f"holds {name}", prompts=run.root / "given.yaml")
        put(run.out / name, kept)


def test_a_users_system_prompts_stop_an_optimisation(run):
    put(run.out / "system_prompts.yaml")
    assert run.is_refused("holds system_prompts.yaml", **{"system_prompts.enabled": True})


@pytest.mark.parametrize("after_the_write", [False, True])
def test_an_interrupted_write_leaves_the_file_jaxfids(tmp_path, monkeypatch, after_the_write):
    def interrupted(path, content):
        if after_the_write:
            path.write_bytes(content)
        raise KeyboardInterrupt

    OutputFolder(tmp_path).write("a", b"first")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folder, "write_bytes", interrupted)
        OutputFolder(tmp_path).write("a", b"second")
    with pytest.raises(KeyboardInterrupt), OutputFolder(tmp_path).filling("weights") as path:
        put(path / "shard")
        raise KeyboardInterrupt
    OutputFolder(tmp_path).reserve(["a"], folders=["weights"])
    OutputFolder(tmp_path).write("a", b"third")
    assert (tmp_path / "a").read_bytes() == b"third"


def test_a_damaged_record_is_named(tmp_path):
    put(tmp_path / RECORD, b"{")
    with pytest.raises(JaxfidError, match="is damaged"):
        OutputFolder(tmp_path).reserve([])


def test_only_the_leader_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "is_leader", lambda: False)
    out = folder.output_folder(tmp_path / "out")
    out.reserve(["a.csv"])
    out.write("a.csv", pd.DataFrame({"a": [1]}))
    out.remove(lambda name: True)
    assert not out.path.exists()


@pytest.fixture
def mock_model(monkeypatch):
    """The arguments for a model of some name, on a loopback server."""
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    with ApiServer(answering("positive", "negative")) as server:
        common = (f"api.base_url={server.url}/v1", "task.limit=2", "analyses=[]")
        yield lambda name: (f"models=[openai:{name}]", *common)


@pytest.mark.slow
def test_an_export_replaces_only_an_export(cli, mock_model, run):
    cli(*mock_model("first"))
    cli(*mock_model("second"))
    cli(*mock_model("first"), "command=export", "out=out")
    cli(*mock_model("second"), "command=export", "out=out")
    exported = snapshot(run.out)
    assert sorted(exported) == [
        f"reviews/sentence/second_{kind}.tsv.gz" for kind in ("segment", "tokens")
    ]
    again = ["command=export", "out=out", "models=[published:all]", "published.path=out"]
    assert "This run reads" in cli(*again, fails=True).text
    put(run.out / min(exported))
    refused = cli(*mock_model("second"), "command=export", "out=out", fails=True)
    assert "jaxfid did not write" in refused.text
    assert snapshot(run.out) == exported | {min(exported): b"mine"}


def test_the_command_line_refuses_before_any_work(cli, tmp_path):
    """The model does not exist, so any work would give another error."""
    for name, command in [
        ("report.html", "run"),
        ("report.html", "compare"),
        ("bench.csv", "bench"),
    ]:
        put(tmp_path / "out" / name)
        arguments = [f"command={command}", "models=[./absent]", "bench.baselines=[]", "out=out"]
        assert f"holds {name}, which jaxfid did not" in cli(*arguments, fails=True).text


@pytest.mark.slow
def test_a_conversion_replaces_only_a_conversion(cli, tiny_models, run):
    convert = ["command=convert", f"models=[{tiny_models[0]}]", "out=out"]
    cli(*convert)
    put(run.out / "tiny-a/README.md")
    cli(*convert)
    assert (run.out / "tiny-a/README.md").read_bytes() == b"mine"
    for name in ("tiny-a/orbax/mine", "tiny-a/config.json"):
        put(run.out / name)
        before = snapshot(run.out)
        assert name in cli(*convert, fails=True).text
        assert snapshot(run.out) == before
