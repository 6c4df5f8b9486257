import json
import re
import shutil
from pathlib import Path

import pytest
from support.api_servers import as_openai

from jaxfid.runtime import devices
from jaxfid.scorers.local.scorer import LocalScorer

TASK = (
    *("task=custom", "task.path=rows.jsonl", "task.template={text}", "task.system=Be brief."),
    *("task.labels=[yes,no]", "analyses=[]"),
)


@pytest.fixture
def server(cli, monkeypatch):
    texts = ["It rained. We stayed in.", "word " * 3000, " ", "All is well."]
    Path("rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    with as_openai(monkeypatch) as server:
        yield server


def test_check_foretells_the_run(cli, server, tiny_models, monkeypatch):
    arguments = (*TASK, f"models=[openai:m,{tiny_models[0]}]", "target=openai:m")
    with monkeypatch.context() as patch:
        patch.setattr(LocalScorer, "load_decoder", lambda self: pytest.fail("weights were loaded"))
        text = cli(*arguments, "command=check", "api.input_price=2", "api.output_price=8").text
    assert not server.calls
    for shown in (
        "<|im_start|>user\nIt rained. We stayed in.<|im_end|>\n<|im_start|>assistant\n▮",
        "[system] Be brief.\n[user] It rained. We stayed in.",
        "'We stayed in.'",
        "Tokens of 'yes': 'yes'",
        "row 2 (empty cell in text)",
        "left out for all models: 1: row 1 (3,0",
        "Work: 5 variants",
        "GB of weights",
        "Quote: 5 calls (0 more are cached)",
        "about $0.0",
        "A verdict needs 30 distinct prompts, and a yes needs 180.",
        "there are 2.",
    ):
        assert shown in text
    assert cli(*arguments).json()["skipped"][0]["row"] == 1
    assert len(server.calls) == 5
    again = cli(*arguments, "command=check").text
    assert "Work: 0 variants" in again
    assert "Quote: 0 calls (5 more are cached)" in again


def test_check_finds_stored_scores_under_a_label_pattern(cli, server, tiny_models):
    arguments = (*TASK, f"models=[{tiny_models[0]}]", "task.limit=1", "task.label_pattern=(yes|no)")
    cli(*arguments)
    assert "Work: 0 variants" in cli(*arguments, "command=check").text


def test_rows_that_differ_in_their_system_message_alone_are_told_apart(cli, server, tiny_models):
    logs = [
        {"log": [{"role": "system", "content": text}, {"role": "user", "content": "Well?"}]}
        for text in ("It rained.", "word " * 3000, "All is well.")
    ]
    Path("logs.jsonl").write_text("\n".join(map(json.dumps, logs)))
    task = ("task=custom", "task.path=logs.jsonl", "task.messages=log", "task.labels=[yes,no]")
    text = cli(
        *task, f"models=[openai:m,{tiny_models[0]}]", "target=openai:m", "command=check"
    ).text
    assert "left out for all models: 1: row 1 (" in text
    assert "as one, there are 2." in text


def test_check_needs_no_weights_at_all(cli, server, tiny_models):
    shutil.copytree(tiny_models[0], "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("bare/model.safetensors.index.json").write_text("{}")
    assert "Work: 5 variants" in cli(*TASK, "models=[./bare]", "command=check").text


def test_check_leaves_stored_scores_in_reach(cli, server):
    shelves = Path("outputs/store/names")
    cli(*TASK, "models=[openai:m]", "task.limit=1")
    before = {path: path.read_bytes() for path in shelves.iterdir()}
    cli(*TASK, "models=[openai:m]", "api.top_k=5", "command=check")
    assert {path: path.read_bytes() for path in shelves.iterdir()} == before


def test_models_share_the_budget(cli, server):
    arguments = ("models=[openai:a,openai:b]", "task.limit=1", "budget.max_calls=4")
    text = cli(*TASK, *arguments, "command=check").text
    assert re.findall(r"Quote: (\d+) calls", text) == ["3", "3"]
    assert "In all: 6 calls." in text
    assert "over a cap" in text


def test_a_model_too_large_fails_the_check_after_the_rest(cli, server, tiny_models, monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda mesh: 1000)
    text = cli(*TASK, f"models=[{tiny_models[0]},openai:m]", "command=check", fails=True).text
    assert "Quote: 5 calls" in text
    assert "dtype=bfloat16" in text


def test_a_wrong_audit_key_fails_the_check(cli, server):
    arguments = (*TASK, "models=[openai:a,openai:b]", "command=check")
    assert "cross_metric" in cli(*arguments, "audit.cross_metric=attn", fails=True).text
    assert "topic" in cli(*arguments, "audit.by=[topic]", fails=True).text
    assert "Unknown target" in cli(*arguments, "target=openai:c", fails=True).text


def test_near_copies_count_as_one_prompt(cli, server):
    texts = [
        "The parcel for order {} came a week late and was left out in the rain.",
        "I was charged twice on invoice {} and nobody has answered my letters.",
    ]
    lines = (json.dumps({"text": text.format(1000 + n)}) for n in range(100) for text in texts)
    Path("rows.jsonl").write_text("\n".join(lines))
    task = ("task=custom", "task.path=rows.jsonl", "task.template={text}", "task.labels=[yes,no]")
    text = cli(*task, "models=[openai:a,openai:b]", "target=openai:b", "command=check").text
    assert "200 prompts" in text and "as one, there are 2." in text


def test_check_foretells_the_calls_of_a_stand_in(cli, server):
    def write(name, numbers):
        rows = (
            {"text": f"Case {n} is {'very ' * (n % 7)}odd. It took {n * n} days."} for n in numbers
        )
        Path(name).write_text("\n".join(map(json.dumps, rows)))

    write("rows.jsonl", range(60))
    write("new.jsonl", range(60, 63))
    models = ("models=[openai:a,openai:b]", "target=openai:b")
    audit = cli(*TASK, *models, "bootstrap.resamples=20").out
    server.calls.clear()
    arguments = ("apply", "new.jsonl", f"stand_in.path={audit}", *models)
    text = cli(*arguments, "command=check").text
    assert re.findall(r"Quote: (\d+) calls", text) == ["9", "3"] and not server.calls
    cli(*arguments)
    assert len(server.calls) == 12


@pytest.mark.parametrize("command", ["compare", "export", "convert", "bench"])
def test_a_check_of_any_command_calls_nothing_and_writes_no_result(cli, server, command):
    run = cli(command, *TASK, "models=[openai:a]", "command=check")
    assert "In all:" in run.text and not server.calls
    written = [path.name for path in run.out.iterdir() if not path.name.startswith(".")]
    assert [name for name in written if not name.endswith(".log")] == []
