"""A new signal is one file: its column, metrics, heatmaps and stored parts all follow."""

import re
import sys

import numpy as np
import pandas as pd
import pytest
from support.reference import reference

from jaxfid import signals
from jaxfid.config.presets import CONF
from jaxfid.scorers.local.scorer import LocalScorer

DOCS = (CONF.parent / "docs" / "architecture.md").read_text()
(FILE,) = re.findall(r"^```python\n(.*?)^```", DOCS, re.M | re.S)


@pytest.fixture
def add_file(tmp_path, monkeypatch):
    folder = tmp_path / "more_signals"
    folder.mkdir()
    monkeypatch.setattr(signals, "__path__", [*signals.__path__, str(folder)])

    def forget():
        signals.catalogue.cache_clear()
        sys.modules.pop("jaxfid.signals.added", None)

    def add(text):
        (folder / "added.py").write_text(text)
        forget()

    yield add
    forget()


def scored(run):
    return sum(timing["scored"] for timing in run.json()["timings"]["models"].values())


def test_one_file_adds_a_signal(add_file, cli, tiny_models, tmp_path, monkeypatch):
    first, second = tiny_models
    arguments = (f"models=[{first},{second}]", "task.limit=2", "bootstrap.resamples=20")
    before = cli(*arguments, "analyses=[]")
    stored = {path: path.read_bytes() for path in tmp_path.rglob("scores/*/*.parquet")}
    add_file(FILE)
    assert "attention_last" not in cli(*arguments, "analyses=[]").table("segments.parquet")

    arguments += ("signals=[attention_last]", "audit.cross_metric=cross_attn_last_abs")
    run = cli(*arguments, "analyses=[heatmaps,cross]", f"target={second}")
    segments, prompts = run.table("segments.parquet"), run.table("prompts.parquet")
    pd.testing.assert_frame_equal(
        segments.drop(columns="attention_last"), before.table("segments.parquet")
    )
    assert scored(run) == 0
    assert stored == {path: path.read_bytes() for path in tmp_path.rglob("scores/*/*.parquet")}

    truth, own = reference(first), segments[segments["model"] == first]
    for line in own.itertuples():
        prompt = prompts.iloc[line.row]
        text = truth.text(prompt.system, prompt.user)
        encoded = truth.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        starts, ends = np.array(encoded["offset_mapping"]).T - text.index(prompt.user)
        weights = truth.forward(encoded["input_ids"])[2][-1, :, -1].mean(0)
        expected = weights[(starts < line.end) & (ends > line.start)].sum()
        assert line.attention_last == pytest.approx(expected, abs=1e-5)

    x, other = own["attention_last"], segments[segments["model"] == second]
    for figure, metric, y in [
        ("heatmaps", "attn_last", other["attention_last"]),
        ("cross", "cross_attn_last", other["attribution"]),
        ("cross", "cross_attn_last_abs", other["attribution"].abs()),
    ]:
        table = run.table(f"figures/{figure}.csv").set_index(["metric", "surrogate"])
        assert table.loc[(metric, first), "value"] == pytest.approx(np.corrcoef(x, y)[0, 1] ** 2)
    assert run.table("verdict.csv")["value"].iloc[-1] == table.loc[(metric, first), "value"]

    monkeypatch.setattr(LocalScorer, "load_decoder", lambda _: pytest.fail("weights were loaded"))
    pd.testing.assert_frame_equal(
        cli(*arguments, "analyses=[]").table("segments.parquet"), segments
    )


def test_a_signal_is_measured_again_under_another_version_or_setting(add_file, cli, tiny_models):
    def values(number, options):
        add_file(
            "from jaxfid.core import Signal\n"
            f"measure = lambda model, job: [{number}] * len(job.edits)\n"
            f"SIGNALS = [Signal('own', 'segment', metric='own', measure=measure, {options})]"
        )
        run = cli(f"models=[{tiny_models[0]}]", "task.limit=1", "signals=[own]", "analyses=[]")
        return set(run.table("segments.parquet")["own"])

    assert [values(1, ""), values(2, ""), values(3, "version=2")] == [{1}, {1}, {3}]
    assert values(4, "settings={'steps': 8}") == {4}


def test_an_unknown_signal_is_named(add_file, cli):
    add_file(FILE)
    assert "Did you mean 'attention_last'" in cli("signals=[attention_lst]", fails=True).text
