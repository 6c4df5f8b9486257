"""An audit's whole output, progress and warnings included, fits one screen."""

import json
import re
from pathlib import Path

import pytest
from support.api_models import QUEUES, text_alone
from support.api_servers import as_openai
from support.made_up import LABELS, model, rows

import jaxfid
from jaxfid.core import Note
from jaxfid.report.terminal import print_results

MOST_WORDS = 200
ROOT = Path(__file__).parents[2]


@pytest.fixture
def server(monkeypatch):
    with as_openai(monkeypatch) as server:
        yield server


def on_screen(text):
    """A progress line is drawn over itself."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


def assert_fits(run):
    screen, advice = on_screen(run.text), run.json("verdict.json")["recommendation"]
    assert len(screen.split()) <= MOST_WORDS and len(screen.splitlines()) <= 30, screen
    assert advice["headline"] in screen and str(run.out / "report.html") in screen
    return screen


def test_twelve_released_models(cli, published_dir):
    models = "models=[published:all]", "target=published:gpt-4o"
    run = cli("task=boolq", *models, "task.limit=300", "analyses=[]")
    screen, verdict = assert_fits(run), run.table("verdict.csv").set_index(["level", "candidate"])
    advice = run.json("verdict.json")["recommendation"]
    line = verdict.loc[advice["level"], advice["model"]]
    assert re.search(rf"Fidelity +{line.value:.2f} +{line.lo:.2f} to {line.hi:.2f}", screen)


def test_a_sampled_target(cli, server):
    server.respond = text_alone(QUEUES)
    Path("rows.json").write_text(json.dumps(rows(32, 2)))
    task = ["task=custom", "task.path=rows.json", "task.template={text}"]
    task.append(f"task.labels=[{','.join(QUEUES)}]")
    models = "models=[openai:a,openai:b]", "target=openai:b", "api.readout=sample", "api.samples=4"
    screen = assert_fits(cli(*task, *models, "analyses=[]"))
    assert "gives only text" in screen and "Sampled fidelity" in screen


@pytest.mark.slow
def test_the_demos_audit(cli, tiny_models):
    """Its arguments, but for the models."""
    recipe = (ROOT / "Makefile").read_text().split("\ndemo:")[1].split("\n\n")[0]
    arguments = re.findall(r"(?:task|ablation)\.\w+=[^\s']+", recipe)
    arguments = [argument.replace("=docs", f"={ROOT}/docs") for argument in arguments]
    models = f"models=[{tiny_models[0]},{tiny_models[1]}]", f"target={tiny_models[1]}"
    run = cli(*arguments, *models, "analyses=[]")
    assert len(re.findall(r"100%\|", assert_fits(run))) == 2
    assert run.table("verdict.csv")["prompts"].max() >= 180


def test_cautions_that_have_no_room_are_counted(tmp_path, capsys):
    options = {"labels": LABELS, "store": tmp_path, "settings": {"analyses": []}}
    results = jaxfid.audit([model("a", 0.1)], rows(40), target=model("b"), **options)._results
    doubts = [Note("doubt", f"Doubt {n} takes six words here. It goes on.") for n in range(40)]
    results.study.notes.extend([*doubts, Note("done", "This was done.", "info")])
    capsys.readouterr()
    print_results(results)
    screen = capsys.readouterr().out
    rest = int(re.search(r"has (\d+) more cautions", screen)[1])
    assert 0 < rest == 40 - screen.count("Doubt") < 40 and "This was done" not in screen
    assert len(screen.split()) <= MOST_WORDS
