"""The last part of docs/explain.md as it is written, with tiny weights under the model's name."""

import re
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from support.api_servers import as_openai
from support.reference import SMOL

DOCS = Path(__file__).resolve().parents[2] / "docs"
PAGE = (DOCS / "explain.md").read_text().partition("## Retrieved documents in a table")[2]


def block(language):
    return re.search(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)[1]


@pytest.fixture
def documented(cli):
    """The words of the page's command, as the shell splits them."""
    Path("docs").symlink_to(DOCS)
    script = "jaxfid() { printf '%s\\0' \"$@\"; }\n" + block("sh")
    return subprocess.check_output(["bash", "-c", script], text=True).split("\0")[:-1]


@pytest.fixture
def weights(cli, tiny_models):
    """A folder with a hub id's name wins over the hub."""
    link = Path(SMOL).resolve()
    link.parent.mkdir()
    link.symlink_to(tiny_models[0])
    return link


@pytest.fixture
def server(monkeypatch):
    with as_openai(monkeypatch) as server:
        server.respond = lambda call: call.text("It does. Ask", cut_off="Parking" in call.user)
        yield server


def written_by(model, words):
    given = [word for word in words if not word.startswith(("task.response=", "out="))]
    return [*given, f"task.response_model={model}", "task.max_tokens=6", "analyses=[]"]


def test_the_page_leads_from_a_file_to_painted_sources(cli, documented, weights):
    cli(*documented)
    names = {}
    exec(block("python"), names)
    sentences = ["Your refund takes 14 days.", "Your account is erased in May.", "We open at nine."]
    assert names["best"]["sentence_text"].str.strip().tolist() == sentences
    page = Path("outputs/sources/report.html").read_text()
    assert re.findall(r"<blockquote[^>]*>(.*?)</", page) == sentences
    summed = names["sources"].groupby(["row", "ordinal"])["attribution"].sum()
    whole = pd.read_parquet("outputs/sources/segments.parquet")["attribution"]
    assert summed.tolist() == pytest.approx(whole.tolist(), abs=1e-4)
    assert "no place for task.response" in cli(*documented, "command=export", fails=True).text


@pytest.mark.parametrize("author", ["smollm2-135m-instruct", "openai:writer"])
def test_a_generated_response_needs_no_model_again(
    author, cli, documented, weights, server, monkeypatch
):
    words = written_by(author, documented)
    first = cli(*words)
    assert first.table("prompts.parquet")["cut_short"].iloc[1]
    assert "cut short" in (first.out / "report.html").read_text()
    assert len(server.calls) == (2 if author.startswith("openai") else 0)
    server.calls.clear()
    assert "writing" not in cli(*words).text
    weights.unlink()
    monkeypatch.delenv("OPENAI_API_KEY")
    again = cli(*words, "command=compare")
    pd.testing.assert_frame_equal(again.table("sources.parquet"), first.table("sources.parquet"))
    assert not server.calls


def test_nothing_is_written_for_a_model_that_could_not_score_it(cli, documented, server):
    run = cli(*written_by("openai:m", documented), "models=[openai:m]", fails=True)
    assert "cannot score a given response" in run.text
    assert not server.calls
