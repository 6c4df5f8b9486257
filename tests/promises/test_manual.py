"""The manual is short, its reference is current, and its links and commands are valid."""

import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from support import surface
from support.surface import reference

import jaxfid
from jaxfid.config.presets import CONF
from jaxfid.data.tasks import load_task
from jaxfid.paper import analyses
from jaxfid.paper.system_prompts.conditions import read_prompts
from jaxfid.runtime import devices
from jaxfid.scorers.remote.provider import read_tools

ROOT = CONF.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = ROOT / "docs" / "examples"
FENCED = re.compile(r"^(?P<fence>`{3,})(?P<language>\w*)\n(?P<text>.*?)^(?P=fence)$", re.M | re.S)


def blocks(page, *languages):
    found = FENCED.finditer(page.read_text())
    return [block["text"] for block in found if block["language"] in languages]


def links(page):
    """The file and the anchor of each link that stays within the repository."""
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", page.read_text()))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    return [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def command_lines(page):
    text = "".join(blocks(page, "sh", "bash", "text")).replace("\\\n", "")
    return re.findall(r"^(?:python -m )?jaxfid (.*)", text, re.M)


def words_of(line):
    """As the shell splits them. `...` stands for a run's other settings."""
    printed = subprocess.check_output(["bash", "-fc", f"printf '%s\\0' {line}"], text=True)
    words = printed.replace("--config-dir\0", "--config-dir=").split("\0")[:-1]
    return [word for word in words if word != "..."]


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES[1:]) <= 22_000


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_reference_is_what_make_docs_writes(name):
    assert (ROOT / "docs" / name).read_text() == reference.page(name), "Run `make docs`."


def test_the_reference_has_every_setting_and_public_name():
    listed = re.findall(r"^- `([\w.]+)", reference.page("configuration.md"), re.M)
    assert {key.removeprefix("model.") for key in surface.config_keys()} <= set(listed)
    listed = re.findall(r"^- `(\w+)", reference.page("python-reference.md"), re.M)
    assert set(jaxfid.__all__) <= set(listed)


@dataclass
class HalfDescribed:
    #: Takes two
    #: lines.
    first: int = 1
    second: int = 2


def test_a_setting_needs_a_description():
    assert reference.descriptions(HalfDescribed) == {"first": "Takes two lines."}
    with pytest.raises(ValueError, match="second needs"):
        list(reference.section_lines("Half", HalfDescribed))


def test_a_column_needs_a_description():
    written = {"prompts.parquet": ["log_prob_yes", "odd", "odd_lo"], "new.csv": ["task", "rank"]}
    assert surface.undescribed(written) == {"prompts.parquet": ["odd"], "new.csv": ["rank"]}


def test_every_page_that_the_code_names_exists():
    files = [*(ROOT / "jaxfid").rglob("*.py"), *CONF.rglob("*.yaml"), ROOT / "docs" / "tour.ipynb"]
    named = re.findall(r"\b([a-z-]+\.md)\b", "".join(file.read_text() for file in files))
    assert named and set(named) <= {page.name for page in PAGES}


def test_every_link_leads_somewhere():
    pages = [*PAGES, ROOT / "CHANGELOG.md"]
    assert {page.name: broken for page in pages if (broken := broken_links(page))} == {}


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## The `a.b` key\n[1](#the-ab-key) [2](#other) [3](gone.md) `[4](code)`")
    assert broken_links(page) == ["page.md#other", "gone.md#"]


def test_the_front_page_leads_to_every_other():
    front = ROOT / "docs" / "README.md"
    assert set(PAGES[1:]) - {file for file, _ in links(front)} == {front}


def test_the_pages_name_every_example_and_no_other():
    text = "".join(page.read_text() for page in PAGES)
    named = {EXAMPLES / name for name in re.findall(r"\bexamples/([\w/]+\.\w+)", text)}
    assert named == set(EXAMPLES.rglob("*.*"))


@pytest.mark.parametrize(
    ("page", "language", "file"),
    [
        ("audit.md", "csv", "mails.csv"),
        ("audit.md", "yaml", "conf/experiment/mails.yaml"),
        ("data.md", "yaml", "conf/task/few_shot.yaml"),
        ("data.md", "json", "ticket_logs.jsonl"),
        ("explain.md", "json", "rag.jsonl"),
        ("paper.md", "yaml", "prompts.yaml"),
    ],
)
def test_a_page_shows_its_example_as_it_is(page, language, file):
    assert (EXAMPLES / file).read_text().startswith(blocks(ROOT / "docs" / page, language)[-1])


def read_files(workspace):
    settings = workspace.settings
    for task in filter(lambda task: task.path, workspace.tasks()):
        # A stand-in's new rows have no answers.
        task = replace(task, answer=None) if settings.command == "apply" else task
        loaded = load_task(task, columns=settings.audit.by, unit=settings.ablation.unit)
        assert loaded.prompts
        assert not loaded.skipped
    if path := settings.system_prompts.path:
        ids = {name: entry.id for name, entry in workspace.entries.items()}
        assert read_prompts(Path(path), ids).best.keys() == ids.keys()
    if settings.api.tools:
        assert read_tools(settings.api).functions


@pytest.fixture
def settings_only(cli, monkeypatch):
    """Commands stop once their settings and files are read, so no model is loaded or called."""
    read = []

    def main(workspace, _):
        analyses.chosen(workspace.settings.analyses)
        assert workspace.tasks()
        assert all(map(workspace.shared.api_of, workspace.entries.values()))
        read_files(workspace)
        read.append(workspace.settings)

    monkeypatch.setattr("jaxfid.cli.commands.execute", main)
    monkeypatch.setattr(devices, "join_cluster", lambda _: None)

    Path("docs").symlink_to(ROOT / "docs")
    # What the pages tell the reader to save, or take for granted.
    saved = {
        "my_conf/model/untemplated.yaml": "id: some/model",
        "runs/sft/checkpoint-1/config.json": "{}",
    }
    for name, text in saved.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return read


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(command_lines, PAGES)], ids=lambda page: page.stem)
def test_every_command_has_valid_settings_and_files(page, cli, settings_only):
    for line in command_lines(page):
        settings_only.clear()
        cli(*words_of(line))
        assert settings_only, line
