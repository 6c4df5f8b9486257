"""Runs docs/audit.md and docs/python.md as written, with tiny weights under the models' names."""

import json
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pandas as pd
import pytest
from support.api_servers import as_openai
from support.reference import SMOL, SMOL_360

from jaxfid.config.settings import AuditSettings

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
    check, run, rebuild, quote, _ = blocks("audit.md", "sh")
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
    level = written["levels"]["prediction"]
    names = [*written, *level, *level["candidates"][0], *(f.name for f in fields(AuditSettings))]
    assert [name for name in names if f"`{name}`" not in (DOCS / "audit.md").read_text()] == []


def test_the_audit_pages_picture(cli, data_dir, published_dir):
    assert "5 of the 6 measured candidates qualify" in typed(cli, blocks("audit.md", "sh")[-1]).text
    assert Path("outputs/gpt-4o/report.html").stat().st_size < 10_000_000


@pytest.mark.filterwarnings("ignore:.*the labels hold only")
def test_the_python_page_runs(stand_ins):
    names = {}
    for block in blocks("python.md", "python"):
        exec(block, names)
    assert "add at least 27" in names["audit"].summary
    assert Path("audit/report.html").exists()
    assert names["found"].residuals.shape == (3, 4, 48)


@pytest.mark.filterwarnings("ignore:.*the labels hold only")
def test_the_page_on_own_signals_runs(stand_ins):
    names = {}
    for block in blocks("own-signals.md", "python"):
        exec(block, names)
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
