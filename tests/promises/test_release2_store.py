"""What version 1.1.0 stored opens whole, and is not paid for again.

That version wrote `stores/release2`, by the commands in its `runs.json`. Never regenerate it.

| Run | Stored |
|---|---|
| conversation | Tool turns, dropped turns, labels of several tokens, and a replacing part |
| sampled | Labels in JSON, in tool calls, and in the text of Anthropic's client |
| response | A generated response, scored by token under several edits at once |
| signals | A local model's gradients and patches |
| audit, apply | The audit whose evidence and stand-in are in `earlier`, and its new rows |
"""

import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import surface
from support.api_servers import AMBIENT, KEY, ApiServer, error

from jaxfid.config.api import ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.core import digest
from jaxfid.scorers.remote.address import Address

FROZEN = Path(__file__).parent.parent / "stores" / "release2"
RUNS = json.loads((FROZEN / "runs.json").read_text())


@pytest.fixture(autouse=True)
def frozen_files(tmp_path, monkeypatch):
    """In the folder of `cli`, with no key, and with the address that the mock had then."""
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    for variable in AMBIENT:
        monkeypatch.delenv(variable, raising=False)
    point_at(RUNS["url"], monkeypatch)


def point_at(url, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)


def reply_folders(store):
    """Of each model, at the address that is set."""
    addresses = (Address(ModelSettings(name), ApiSettings()) for name in RUNS["models"])
    return [Path(store) / "replies" / digest(address.identity) for address in addresses]


def as_text(table):
    """A line for each depth of a patch, since CSV holds no lists."""
    return (table.explode("patching") if "patching" in table else table).to_csv(index=False)


def assert_frozen_values(outcome, run):
    paths = list((FROZEN / "expected" / run).iterdir())
    assert paths
    for path in paths:
        (written,) = outcome.out.glob(f"{path.stem}.*")
        expected = pd.read_csv(path)
        # That version marked estimates as trusted. Now none is, whoever saved the stand-in.
        expected[expected.filter(regex="^(trusted|familiar)").columns] = False
        found = pd.read_csv(io.StringIO(as_text(outcome.table(written.name))))
        if len(changes := [name for name in found if name.startswith("change_")]) > 2:
            # It was then of the first label against the second, as the changelog's step gives it.
            then = found[changes[0]] - found[changes[1]]
            found = found.assign(attribution=then, attribution_bounded=then)
        found = found[expected.columns]
        pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-6, obj=path.name)


@pytest.mark.parametrize("run", ["conversation", "sampled", "response", "signals", "audit"])
def test_compare_gives_the_frozen_values_and_columns(run, cli):
    """The audit also reads the earlier one, whose figures are in its change.csv."""
    outcome = cli(*RUNS["arguments"][run], "command=compare", "store=store", "budget.max_calls=0")
    assert_frozen_values(outcome, run)
    surface.assert_columns(surface.columns(outcome.out), f"release2/{run}")
    assert not list(Path("store").rglob("*.damaged"))


@pytest.mark.parametrize("run", ["conversation", "sampled", "response", "apply"])
def test_the_frozen_replies_give_those_values_with_no_call(run, cli, monkeypatch):
    """The new store has no scores, as after a correction. `apply` opens the saved stand-in."""
    frozen = reply_folders("store")
    with ApiServer(lambda _: error(401, "This reply was paid for.")) as server:
        point_at(server.url, monkeypatch)
        for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            monkeypatch.setenv(variable, KEY)
        # An endpoint's folder is named by its port.
        for then, now in zip(frozen, reply_folders("new"), strict=True):
            shutil.copytree(then, now)
        outcome = cli(*RUNS["arguments"][run], "store=new")
    assert server.calls == []
    assert_frozen_values(outcome, run)
    surface.assert_columns(surface.columns(outcome.out), f"release2/{run}")
