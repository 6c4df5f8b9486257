"""Runs the guide's pages as written, with tiny weights under the models' names."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from support import surface
from support.api_servers import as_openai
from support.reference import SMOL, SMOL_360

DOCS = Path(__file__).resolve().parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch, tiny_models):
    """A folder with a hub id's name wins over the hub."""
    monkeypatch.chdir(tmp_path)
    links = [tmp_path / name for name in (SMOL, SMOL_360)]
    links[0].parent.mkdir()
    for link, folder in zip(links, tiny_models, strict=True):
        link.symlink_to(folder)
    return links


@pytest.fixture
def server(monkeypatch):
    with as_openai(monkeypatch) as server:
        yield server


def typed(cli, command):
    program, *words = shlex.split(command.replace("\\\n", ""))
    assert program == "jaxfid"
    # The fixture moves flags to the front, so a flag and its value must be one word.
    return cli(*shlex.split(shlex.join(words).replace("--config-dir ", "--config-dir=")))


def test_the_audit_page_leads_from_a_csv_to_a_verdict(cli, stand_ins, server, monkeypatch):
    Path("docs").symlink_to(DOCS)
    check, run, rebuild, quote, *_ = blocks("audit.md", "sh")
    assert "6 prompts" in typed(cli, check).text

    quoted = re.search(r"Quote: (\d+) calls", typed(cli, quote).text)
    api = quote.splitlines()[-1]
    run, rebuild = run + api, rebuild + api
    assert not server.calls
    assert "add at least 24" in typed(cli, run).text
    assert len(server.calls) == int(quoted[1])
    assert "fidelity by channel" in Path("outputs/mails/report.html").read_text()

    for link in stand_ins:
        link.unlink()
    monkeypatch.delenv("OPENAI_API_KEY")
    typed(cli, rebuild)
    assert len(server.calls) == int(quoted[1])
    first, second = (pd.read_csv(f"outputs/{out}/verdict.csv") for out in ("mails", "strict"))
    pd.testing.assert_series_equal(first["value"], second["value"])
    assert first["value"].notna().all()
    assert second["bar"].tolist() == [0.5, 0.5, 0.7, 0.7, 0.5, 0.5]

    written = json.loads(Path("outputs/mails/verdict.json").read_text())
    level, page = written["levels"]["prediction"], (DOCS / "outputs.md").read_text()
    assert [name for name in [*written, *level] if f"`{name}`" not in page] == []
    assert surface.undescribed({"verdict.csv": level["candidates"][0]}) == {}
    assert surface.undescribed(surface.columns(Path("outputs/mails"))) == {}


def test_the_explain_page_runs_and_its_columns_are_described(cli, stand_ins):
    Path("docs").symlink_to(DOCS)
    log, _, system_prompt, _ = blocks("explain.md", "sh")
    Path("least.jsonl").write_text(blocks("explain.md", "json")[0])
    written = {}
    for command in (log, system_prompt, "jaxfid explain least.jsonl"):
        columns = surface.columns(typed(cli, command).out)
        assert surface.undescribed(columns) == {}
        written |= columns
    assert {"sources.parquet", "recurring.csv"} <= written.keys()


def test_the_paper_page_leads_to_its_table(cli, published_dir):
    command = blocks("paper.md", "sh")[0].splitlines()[-1]
    typed(cli, f"{command} bootstrap.resamples=20 analyses=[groups]")
    table = pd.read_csv("outputs/table/tasks.csv")
    assert set(table["task"]) == {"boolq", "anli_r3", "winogrande"}
    assert Path("outputs/table/tasks.tex").exists()


def test_the_audit_pages_released_scores(cli, data_dir, published_dir):
    (command,) = (block for block in blocks("audit.md", "sh") if "published:all" in block)
    assert "to explain which text drives gpt-4o" in typed(cli, command).text
    assert (
        "5 of the 6 measured candidates qualify" in Path("outputs/gpt-4o/report.html").read_text()
    )
    assert Path("outputs/gpt-4o/report.html").stat().st_size < 10_000_000


@pytest.mark.filterwarnings("ignore:.*the labels hold only")
def test_the_python_page_runs(stand_ins):
    names = {}
    # The last adds a readout for good, so tests/study/test_new_readout.py runs it.
    for block in blocks("python.md", "python")[:-1]:
        exec(block, names)
    assert "add at least 27" in names["audit"].summary
    assert Path("audit/report.html").exists()


@pytest.mark.filterwarnings("ignore:.*the labels hold only")
def test_the_page_on_internals_runs(stand_ins):
    names = {}
    for block in blocks("internals.md", "python"):
        exec(block, names)
    assert names["found"].residuals.shape == (3, 4, 48)
    assert names["tabled"].segments["cold"].tolist() == pytest.approx([3.5, 0.2])
    assert names["audit"].segments["norm"].gt(0).all()


@pytest.mark.slow
def test_the_same_rows_in_each_saved_form_give_the_same_numbers(cli, server):
    texts = ["Café au lait; très bon. Again!", "NA", "007", 'He said "no", twice.\nThen left.']
    table = pd.DataFrame({"text": texts, "ok": ["yes", "no", "yes", "no"]})
    shouted = table.assign(ok=["TRUE", "0", "Yes", "false"]).set_axis([" TEXT ", "Ok"], axis=1)
    table.to_csv("clean.csv", index=False)
    shouted.to_csv("semicolons.csv", index=False, sep=";", encoding="cp1252", lineterminator="\r\n")
    table.to_csv("utf16.tsv", index=False, sep="\t", encoding="utf-16")
    Path("title.csv").write_text("Export\n\n" + table.to_csv(index=False) + "\n,\n", "utf-8-sig")
    shouted.to_excel("book.xlsx", index=False, startrow=2)
    table.to_json("lines.jsonl", orient="records", lines=True)
    table.assign(ok=[True, False] * 2).to_json("list.json", orient="records")
    table.to_parquet("rows.parquet")

    def numbers(path):
        run = cli(
            *("task=custom", f"task.path={path}", "task.template={text}", "task.answer=ok"),
            *("task.labels=[yes,no]", "models=[openai:a,openai:b]", "target=openai:b"),
            *("analyses=[]", f"store=store-{path}"),
            *(["task.encoding=cp1252"] if path == "semicolons.csv" else []),
        )
        return [run.table(name) for name in ("prompts.parquet", "segments.parquet", "verdict.csv")]

    clean = numbers("clean.csv")
    assert clean[0]["user"].tolist() == texts * 2
    others = "semicolons.csv utf16.tsv title.csv book.xlsx lines.jsonl list.json rows.parquet"
    for path in others.split():
        for found, expected in zip(numbers(path), clean, strict=True):
            pd.testing.assert_frame_equal(found, expected, check_exact=True, obj=path)
