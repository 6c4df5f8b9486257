"""`command=compare` finds the scores that its settings mean, and says where they are old."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support.api_servers import AMBIENT, KEY, ApiServer, answering

from jaxfid.scorers.remote.scorer import RemoteScorer

FORMAT_1 = Path(__file__).parents[1] / "stores" / "format1"
TASK = ("task=custom", "task.path=rows.json", "task.template={text}", "task.labels=[yes,no]")
QUICK = ("models=[openai:m]", "analyses=[]")


@pytest.fixture(autouse=True)
def rows(cli, monkeypatch):
    for variable in AMBIENT:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    texts = ['He wrote: "It broke. I wept. Never again."', "It rained. We left."]
    Path("rows.json").write_text(json.dumps(texts))


def as_version_1(monkeypatch):
    """Its readings went in another cache."""
    monkeypatch.setattr(RemoteScorer, "fingerprint", lambda self: self.asking)


def forget_servers():
    for path in Path("outputs/store/names").iterdir():
        if "asking" in json.loads(path.read_text())["model"]:
            path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("released", [False, True])
def test_each_server_keeps_its_own_scores(released, cli, monkeypatch):
    with ApiServer() as a, ApiServer(answering("no", "yes")) as b, monkeypatch.context() as patch:
        if released:
            as_version_1(patch)
        urls = [f"api.base_url={server.url}/v1" for server in (a, b)]
        runs = [cli(*TASK, *QUICK, url).table("prompts.parquet") for url in urls]
    if released:
        forget_servers()
    assert not runs[0].equals(runs[1])
    for url, expected in zip(urls, runs, strict=True):
        found = cli(*TASK, *QUICK, url, "command=compare")
        pd.testing.assert_frame_equal(found.table("prompts.parquet"), expected)
        assert "stored scores are from" not in found.text
    assert f"stored scores are from {b.url}" in cli(*TASK, *QUICK, "command=compare").text
    other = f"{urls[0]}/other"
    assert "command=run" in cli(*TASK, *QUICK, other, "command=compare", fails=True).text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "then", "note"),
    [
        (TASK, (), "the segments of version 1.0.0"),
        (("task.limit=3",), ("task.name=reviews_dev",), "the reviews and the segments"),
    ],
    ids=["segments", "default rows"],
)
def test_a_store_opens_under_the_rules_that_it_was_made_with(task, then, note, cli, monkeypatch):
    labels = ("yes", "no") if task == TASK else ("positive", "negative")
    with ApiServer(answering(*labels)) as server:
        arguments = (*task, *QUICK, f"api.base_url={server.url}/v1")
        with monkeypatch.context() as patch:
            as_version_1(patch)
            old = cli(*arguments, *then, "ablation.rules=legacy").table("segments.parquet")
        forget_servers()
        found = cli(*arguments, "command=compare")
        assert note in found.text
        pd.testing.assert_frame_equal(
            found.table("segments.parquet").drop(columns="task"), old.drop(columns="task")
        )
        new = cli(*arguments).table("segments.parquet")
        sent = [call.user for call in server.calls]
        assert len(sent) == len(set(sent)) and new["text"].tolist() != old["text"].tolist()
    pd.testing.assert_frame_equal(cli(*arguments, "command=compare").table("segments.parquet"), new)


def test_local_scores_of_the_first_rule_say_so(cli, tmp_path):
    store = shutil.copytree(FORMAT_1 / "store", tmp_path / "store")
    arguments = json.loads((FORMAT_1 / "arguments.json").read_text())
    more = ("command=compare", f"store={store}", f"task.path={FORMAT_1 / 'rows.jsonl'}")
    text = cli(*arguments, *more, "analyses=[]").text
    assert "tiny-a: its scores are from version 1.0.0" in text
    assert "no longer those" not in text


def test_new_weights_under_the_same_path_are_noticed(cli, tiny_models, tmp_path):
    folder = shutil.copytree(tiny_models[0], tmp_path / "model")
    arguments = (*TASK, f"models=[{folder}]", "analyses=[]", "ablation.unit=none")
    cli(*arguments)
    assert "no longer those" not in cli(*arguments, "command=compare").text
    assert (
        "command=run"
        in cli(*arguments, "command=compare", "task.label_rule=paper", fails=True).text
    )
    shutil.copytree(tiny_models[1], folder, dirs_exist_ok=True)
    assert "no longer those" in cli(*arguments, "command=compare").text
