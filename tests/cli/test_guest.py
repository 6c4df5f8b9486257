"""Every command leaves the terminal, and the folder that it runs in, as it found them."""

import json
import logging
import re
from pathlib import Path

import pytest
from support.api_servers import as_openai, error

ESCAPE = "\x1b]0;owned\x07\x1b[2J\x9b"
SHOWN = r"\x1b]0;owned\x07\x1b[2J\x9b"
CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")


@pytest.fixture
def server(monkeypatch):
    with as_openai(monkeypatch) as own:
        yield own


@pytest.fixture
def task(tmp_path_factory):
    """With escapes in the rows, their ids, the system prompt and a model's name."""
    folder = tmp_path_factory.mktemp("elsewhere")
    rows = [{"id": f"{n}{ESCAPE}", "text": f"Row {n} {ESCAPE}. Is {n} odd?"} for n in range(40)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return (
        *("task=custom", f"task.path={folder}/rows.jsonl", "task.template={text}", "task.id=id"),
        *("task.labels=[yes,no]", f"task.system=Judge {ESCAPE}", "task.limit=2", "analyses=[]"),
        *(f'models=[{{id:"openai:a",name:"a{ESCAPE}"}},openai:b]', "bootstrap.resamples=20"),
        f"store={folder}/store",
    )


def test_no_command_prints_an_escape(cli, server, task, tmp_path):
    assert f"[user] Row 0 {SHOWN}" in cli(*task, "command=check").text
    for command in ("check", "run", "compare", "export"):
        text = cli(*task, f"command={command}", f"out={tmp_path}/{ESCAPE}").text
        assert SHOWN in text and not CONTROLS.search(text), command
    server.respond = lambda call: error(401, f"No {ESCAPE}")
    for arguments in (["task.limit=3"], ["-m", "command=check,runn"], [f"task={ESCAPE}"]):
        text = cli(*task, *arguments, fails=True).text
        assert not CONTROLS.search(text), arguments
        assert r"\x1b" in text


def test_whatever_a_command_prints_or_logs_is_escaped(cli, monkeypatch):
    def command(*_):
        print(ESCAPE)
        logging.getLogger("a.library").warning(ESCAPE)

    monkeypatch.setattr("jaxfid.cli.commands.execute", command)
    assert cli("command=export").text == f"{SHOWN}\n" * 2


def test_tables_keep_their_own_styles(cli, server, task, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[1m" in cli(*task, "command=check").text


def test_nothing_is_made_in_the_working_folder(cli, server, task, tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    audit = (*task, "task.limit=40", "target=openai:b")
    cli(*audit, "out=~/audit")
    cli(*audit, "command=apply", f"stand_in.path={home}/audit", "out=~/apply")
    for command in ("check", "compare", "export"):
        cli(*task, f"command={command}", f"out=~/{command}")
    cli("-m", *task, "ablation.unit=sentence,word", "out=~/sweep")
    assert not list(Path().iterdir())
    assert (home / "sweep/1/report.html").is_file()


def test_nor_by_the_commands_that_take_weights(cli, tiny_models, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    common = (f"models=[{tiny_models[0]}]", "task.limit=1", f"store={elsewhere}/store")
    bench = ("bench.baselines=[]", "bench.repeats=1", "bench.workloads=[sentence]")
    cli(*common, "command=convert", f"out={elsewhere}/convert")
    cli(*common, "command=bench", *bench, f"out={elsewhere}/bench")
    assert not list(Path().iterdir())


def test_without_out_each_run_gets_a_new_folder(cli, server, task):
    cli(*task, "out=null")
    cli("-m", *task, "out=null")
    reports = sorted(Path().rglob("report.html"))
    assert [(path.parts[:2], len(path.parts)) for path in reports] == [
        (("outputs", "runs"), 4),
        (("outputs", "sweeps"), 5),
        (("outputs", "sweeps"), 4),
    ]
