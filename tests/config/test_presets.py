"""A YAML file means the same to the command line and to Python."""

import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from support.api_servers import as_openai

from jaxfid.cli.composing import composing
from jaxfid.config.presets import CONF, read_yaml
from jaxfid.core.errors import JaxfidError


def through_hydra(path):
    with composing(), path.open() as file:
        return OmegaConf.to_container(OmegaConf.load(file))


@pytest.mark.parametrize("read", [read_yaml, through_hydra])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("labels: [yes, NO, 007, 1.50, null]", {"labels": ["yes", "NO", "007", "1.50", "null"]}),
        ("turns: [{content: no}, {content: ~}]", {"turns": [{"content": "no"}, {"content": None}]}),
        ("{revision: 607e301, revisions: [0123]}", {"revision": "607e301", "revisions": ["0123"]}),
        ("{revision: null, variants: no}", {"revision": None, "variants": False}),
        ("{version: 2024-08-06, min_p: 1e-3}", {"version": "2024-08-06", "min_p": 0.001}),
        ("{a: &a {x: 1}, b: {<<: *a, x: 2}}", {"a": {"x": 1}, "b": {"x": 2}}),
    ],
)
def test_text_stays_text_and_numbers_are_numbers(read, text, expected, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    assert read(tmp_path / "a.yaml") == expected


def test_a_key_may_not_stand_twice(tmp_path):
    (tmp_path / "a.yaml").write_text("limit: 1\nlimit: 2\n")
    with pytest.raises(JaxfidError, match=r"found limit twice .* line 2"):
        read_yaml(tmp_path / "a.yaml")


def test_experiments_read_as_omegaconf_itself_reads_them():
    paths = [CONF / "config.yaml", *CONF.glob("experiment/*.yaml"), *CONF.glob("pool/*.yaml")]
    assert len(paths) > 1
    for path in paths:
        assert through_hydra(path) == OmegaConf.to_container(OmegaConf.load(path)), path


@pytest.mark.slow
def test_a_launchers_worker_reads_a_task_as_it_is_written(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("task").mkdir()
    Path("rows.csv").write_text("text\nIt rains. We stay.\nIt is dry. We go.\n")
    Path("task/mine.yaml").write_text(
        "{path: rows.csv, template: '{text}', labels: ['yes', 'no'], "
        "turns: [{role: user, content: 007}, {role: assistant, content: no}]}"
    )
    task = ("--config-dir=.", "task=mine", "models=[openai:a]", "analyses=[]", "store=store")
    command = [sys.executable, "-m", "jaxfid", "-m", *task, "hydra/launcher=submitit_local"]
    with as_openai(monkeypatch) as server:
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # Calls arrive in any order, and one variant deletes the first turn.
    sent = {tuple(turn["content"] for turn in call.body["messages"][:2]) for call in server.calls}
    assert sent == {("007", "no"), ("", "no")}
