"""A sweep's own fidelity.csv and page."""

import json
import re
import subprocess
import sys
from html import unescape
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pytest
from support.api_servers import as_openai, error
from support.leaks import Secrets
from support.made_up import logits, rows

from jaxfid.cli import commands

TASK = (
    *("task=custom", "task.path=rows.jsonl", "task.template={text}", "task.labels=[yes,no]"),
    *("models=[openai:a,openai:b]", "analyses=[]", "bootstrap.resamples=20"),
)
UNITS = "ablation.unit=sentence,word"


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    def respond(call):
        odds = logits(call.user) + logits(call.user, call.body["model"]) / 2
        return call.listing([("yes", -3 + odds[0] / 4), ("no", -3 + odds[1] / 4)])

    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows(5, sentences=2))))
    with as_openai(monkeypatch) as server:
        server.respond = respond
        yield server


def lines(folder):
    return pd.read_csv(folder / "fidelity.csv", dtype=str, keep_default_na=False)


def page(folder):
    return (folder / "report.html").read_text()


def links(folder):
    return set(map(unquote, re.findall(r'href="([^"]+/report\.html)"', page(folder))))


def table_line(folder, start):
    """The cells of the first line of the page that starts so, without their intervals."""
    found = re.search(rf'<td class="text">{start}\s(.*?)</tr>', page(folder), re.S)
    return re.findall(r"<td[^>]*>([^<\s]*)", found[1])


def test_it_holds_every_jobs_lines_under_that_jobs_settings(cli):
    run = cli("-m", *TASK, UNITS, "task.limit=shuffle(4,5)")
    table, shown = lines(run.out), {}
    assert list(table)[:4] == ["job", "ablation.unit", "task.limit", "task"]
    for job in "0123":
        ours, config = table[table["job"] == job], run.json(f"{job}/manifest.json")["config"]
        assert ours.iloc[:, 3:].to_numpy().tolist() == lines(run.out / job).to_numpy().tolist()
        assert set(ours["ablation.unit"]) == {config["ablation"]["unit"]}
        assert set(ours["task.limit"]) == {str(config["task"]["limit"])}
        shown[job] = float(ours.query("metric == 'attr' and statistic == 'r2'")["value"].iloc[0])
    cells = list(map(float, table_line(run.out, "F_attr")))
    assert cells == pytest.approx(list(shown.values()), abs=0.006)
    assert links(run.out) == {f"{job}/report.html" for job in "0123"}
    assert str(run.out / "report.html") in run.text
    assert str(run.out / "fidelity.csv") in run.text and "is complete" in run.text
    assert not list(run.out.glob(".jobs-*"))


def test_a_tasks_units_stand_side_by_side(cli):
    run = cli("-m", *TASK, UNITS, "task.name=zebra,ant")
    headings = re.findall(r"<th><span>([^<]+)", page(run.out))
    assert headings == [f"{t}\nby {u}" for t in ("zebra", "ant") for u in ("sentence", "word")]
    assert re.findall(r">Job (\d)<", page(run.out))[:4] == ["0", "2", "1", "3"]


def test_a_failed_job_is_named_and_no_earlier_sweep_stands_in_for_it(cli):
    out = Path("same")
    cli("-m", *TASK, "task.limit=3,4,5", "out=same")
    run = cli("-m", *TASK, "task.path=rows.jsonl,absent.jsonl", "out=same", fails=True)
    table = lines(out)
    assert set(table["job"]) == {"0", "1"} and "task.limit" not in table
    (failed,) = table[table["job"] == "1"].to_dict("records")
    assert failed["value"] == "" and re.match("this job failed: .*absent.jsonl", failed["note"])
    assert links(out) == {"0/report.html"}
    for text in (run.text, page(out)):
        assert "incomplete: 1 of 2 jobs" in text
        assert "Job 1 (task.path=absent.jsonl) failed" in text


def test_a_job_that_lost_a_model_keeps_its_lines_and_is_marked(cli, server):
    respond = server.respond
    server.respond = lambda call: error(401, "No") if call.body["model"] == "c" else respond(call)
    run = cli("-m", *TASK, "models=[openai:a,openai:b],[openai:a,openai:b,openai:c]", fails=True)
    whole, part = (table for _, table in lines(run.out).groupby("job"))
    assert len(part) == len(whole) + 1 and "openai:c" in part["note"].iloc[-1]
    assert re.search(r'Job 1</a>\s*<span class="quiet">incomplete', page(run.out))


def test_a_sweep_may_stand_in_a_file_or_a_glob_and_name_its_folders(cli):
    Path("mine/experiment").mkdir(parents=True)
    for limit in (3, 4):
        content = {"task": {"limit": limit}}
        content["hydra"] = {"sweeper": {"params": {"bootstrap.seed": "range(2)"}}}
        text = f"# @package _global_\n{json.dumps(content)}"
        Path(f"mine/experiment/mine{limit}.yaml").write_text(text)
    folders = "hydra.sweep.subdir='a #${hydra.job.num}'"
    cli("-m", "--config-dir=mine", *TASK, "+experiment=glob(mine*)", "out=null", folders)
    (out,) = Path("outputs/sweeps").iterdir()
    assert set(lines(out)["experiment"]) == {"mine3", "mine4"}
    assert links(out) == {"a #0/report.html", "a #1/report.html"}
    run = cli("-m", "--config-dir=mine", *TASK, "+experiment=mine3")
    assert set(lines(run.out)["bootstrap.seed"]) == {"0", "1"}


def test_hydras_own_key_or_a_file_may_ask_for_the_sweep(cli):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/both.yaml").write_text("# @package _global_\nhydra: {mode: MULTIRUN}")
    for asking in (["hydra.mode=MULTIRUN"], ["--config-dir=mine", "+experiment=both"]):
        assert set(lines(cli(*asking, *TASK, UNITS).out)["job"]) == {"0", "1"}


def test_an_interrupted_sweep_says_what_is_missing(cli, monkeypatch):
    cli("-m", *TASK, "task.limit=3,4", "out=same")
    execute = commands.execute

    def interrupted(workspace, out):
        assert not Path("same/fidelity.csv").exists() and not Path("same/report.html").exists()
        if workspace.settings.task.limit == 4:
            raise KeyboardInterrupt
        execute(workspace, out)

    monkeypatch.setattr(commands, "execute", interrupted)
    assert cli("-m", *TASK, "task.limit=3,4,5", "out=same", fails=True).code == 130
    notes = lines(Path("same")).set_index("task.limit")["note"]
    assert (notes["4"], notes["5"]) == ("this job did not finish", "this job did not start")


def test_a_setting_never_overwrites_a_column_and_a_closed_gate_is_no_failure(cli):
    run = cli("-m", *TASK, "target=openai:a,openai:b", "audit.require=[attribution]", fails=True)
    table = lines(run.out)
    assert run.code == 3 and "is complete" in run.text
    assert table.groupby("swept.target")["target"].nunique().to_dict() == {
        "openai:a": 2,
        "openai:b": 2,
    }


def test_text_stays_text_and_a_secret_stays_out(cli, server):
    secrets = Secrets()
    urls = ",".join(secrets.url(f"{server.url}/{place}", place) for place in "ab")
    texts = ["=cmd|' /C calc'!A0", "<img src=x>, \x1b[2J"]
    systems = ",".join(f'"{text}"' for text in texts)
    extra = f'+api.extra.pass="{secrets["one"]}",'
    run = cli("-m", *TASK, "task.limit=3", f"api.base_url={urls}", f"task.system={systems}")
    table = lines(run.out)
    assert set(table["api.base_url"]) == {f"{server.url}/a", f"{server.url}/b"}
    assert set(table["task.system"]) == {"'" + texts[0], texts[1]}
    assert "<img" not in page(run.out) and r"<img src=x>, \x1b[2J" in unescape(page(run.out))
    failed = cli("-m", *TASK, "task.path=absent", f'{extra}"{secrets["two"]}"', fails=True)
    assert set(lines(failed.out)["api.extra.pass"]) == {"[hidden]"}
    assert not secrets.found_in(run.text, run.out, failed.text, failed.out)


def test_it_replaces_no_file_of_the_users_or_of_a_single_run(cli, server):
    Path("mine").mkdir()
    Path("mine/fidelity.csv").write_text("mine")
    assert "did not write" in cli("-m", *TASK, UNITS, "out=mine", fails=True).text
    assert Path("mine/fidelity.csv").read_text() == "mine" and not server.calls
    cli(*TASK, "out=single")
    assert "single run" in cli("-m", *TASK, UNITS, "out=single", fails=True).text
    cli("-m", *TASK, UNITS, "out=single", "command=check")
    assert "job" not in lines(Path("single"))


def test_one_model_makes_a_list_of_reports(cli):
    run = cli("-m", *TASK, "models=[openai:a],[openai:b]")
    assert lines(run.out).empty and links(run.out) == {"0/report.html", "1/report.html"}


@pytest.mark.slow
def test_a_launchers_jobs_are_gathered_though_one_is_killed(server, tmp_path):
    # Each worker loads this, and the last dies as if Slurm had killed it.
    (tmp_path / "dying.py").write_text(
        "import os, hydra.experimental.callback as hooks, jaxfid.cli.commands as commands\n"
        "class Die(hooks.Callback):\n"
        "    def on_job_start(self, config, **_):\n"
        "        if config.hydra.job.num == 2:\n"
        "            commands.execute = lambda *_: os._exit(9)\n"
    )
    paths = "task.path=rows.jsonl,absent.jsonl,./rows.jsonl"
    launcher = ("hydra/launcher=submitit_local", "+hydra.callbacks.die._target_=dying.Die")
    command = [sys.executable, "-m", "jaxfid", "-m", *TASK, paths, *launcher, "out=out"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert "Job 1 (task.path=absent.jsonl) failed" in done.stdout
    assert "Job 2 (task.path=./rows.jsonl) did not finish" in done.stdout
    table = lines(tmp_path / "out").query("job == '0'").iloc[:, 2:]
    assert table.to_numpy().tolist() == lines(tmp_path / "out/0").to_numpy().tolist() != []
