import re

import numpy as np
import pandas as pd
import pytest
from scipy.stats import pearsonr
from support.made_up import LABELS, logits, model, normal, rows

import jaxfid
from jaxfid import FunctionSignal, JaxfidError, TableSignal
from jaxfid.study.own_signals import combined

TEXT = "It rained. We left. Good tea."


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noisy(text):
    """Half of its variation is the target's attribution."""
    return np.subtract(*logits(text)) + 2**0.5 * normal("probe", text.strip())


def probe(scorer, prompt, segments):
    return segments["text"].map(noisy)


def spans(*lines, **columns):
    return pd.DataFrame(lines, columns=["start", "end", "value"]).assign(**{"row": 0, **columns})


def explained(table, prompt=TEXT, options=None, **settings):
    signals = [TableSignal("sae", table, **settings)]
    found = jaxfid.explain(model("m"), prompt, labels=LABELS, signals=signals, **(options or {}))
    return found.segments["sae"].tolist()


@pytest.mark.parametrize("seed", range(20))
def test_the_rule_matches_a_count_of_characters(seed):
    random = np.random.default_rng(seed)
    text = "".join(random.choice(list("ab \n"), 30))
    cuts = np.sort(random.choice(31, 7, replace=False))
    segments = np.column_stack([cuts[:-1], cuts[1:]])[random.random(6) < 0.8]
    given, values = np.sort(random.integers(31, size=(5, 2))), random.normal(size=5)
    shares = np.zeros((len(segments), 5))
    for span, (start, end) in enumerate(given):
        counting = [at for at in range(start, end) if text[at] in "ab"] or range(start, end)
        for at in counting:
            shares[:, span] += ((segments[:, 0] <= at) & (at < segments[:, 1])) / len(counting)
    rules = {
        "sum": lambda own: own @ values,
        "mean": lambda own: np.average(values, weights=own),
        "max": lambda own: values[own > 0].max(),
    }
    for rule, of in rules.items():
        found = combined(text, segments, given, values, rule)
        np.testing.assert_allclose(found.values, [of(s) if s.any() else np.nan for s in shares])
        np.testing.assert_allclose(found.used, shares.sum(0))


@pytest.mark.slow
def test_a_signal_gets_its_metrics_verdict_floor_and_stand_in():
    data, signal = rows(40), FunctionSignal("probe", probe, models=["m"])
    settings = {"audit.cross_metric": "cross_probe", "bootstrap.resamples": 50}
    options = {"labels": LABELS, "settings": settings}
    models, truthful = [model("m", 0.01)], model("t")
    audit = jaxfid.audit(models, data, target=truthful, signals=[signal], **options)
    own, target = (audit.segments.query("model == @name") for name in "mt")
    assert target["probe"].isna().all()
    expected = pearsonr(own["text"].map(noisy), target["attribution"])[0] ** 2
    line = audit.verdict.query("level == 'cross-level'").iloc[0]
    assert line["lo"] < line["value"] == pytest.approx(expected, abs=1e-5)
    assert np.isfinite(line[["floor_surface", "floor_shuffled"]].astype(float)).all()
    for name in ("cross", "baselines"):
        table = audit.analyses[name].table.dropna(subset="value")
        assert {"cross_probe", "cross_probe_abs"} <= set(table["metric"])

    new = rows(80)[40:]
    with pytest.raises(JaxfidError, match="reads the signal probe"):
        jaxfid.apply(audit.stand_in, new, models=models)
    saved = audit.stand_in.save("saved.json")
    with pytest.warns(UserWarning, match="This stand-in is from"):
        found = jaxfid.apply(saved, new, models=models, signals=[signal])
    truth = [np.subtract(*logits(text)) for text in found.segments["text"]]
    assert pearsonr(found.segments["predicted"], truth)[0] > 0.5
    assert "Item 40 has part 0" in found._repr_html_()
    assert "<table" in audit.stand_in._repr_html_()

    again = TableSignal("probe", own)
    tabled = jaxfid.compare([truthful, *models], data, signals=[again], analyses=[], **options)
    pd.testing.assert_frame_equal(tabled.fidelity, audit.fidelity)


def test_a_signed_copy_of_the_attributions_predicts_their_size_too():
    def copy(scorer, prompt, segments):
        return [np.subtract(*logits(text)) for text in segments["text"]]

    audit = jaxfid.audit(
        [model("m", 0.01)],
        rows(40),
        target=model("t"),
        signals=[FunctionSignal("copy", copy, models=["m"])],
        labels=LABELS,
        analyses=[],
        settings={"audit.cross_metric": "cross_copy_abs", "bootstrap.resamples": 20},
    )
    assert 0.3 < audit.segments["copy"].dropna().gt(0).mean() < 0.7
    figures = audit.fidelity.query("surrogate == 'm' and statistic == 'r'").set_index("metric")
    np.testing.assert_allclose(figures["value"][["cross_copy", "cross_copy_abs"]], 1, atol=1e-5)
    line = audit.verdict.query("level == 'cross-level'").iloc[0]
    assert (line["value"], line["top1"]) == pytest.approx((1, 1), abs=1e-5)


def test_a_changed_function_gives_new_values():
    scorer = model("m")
    for scale in (1, 2):
        signal = FunctionSignal("size", lambda m, p, s, k=scale: k * s["ordinal"], models=["m"])
        found = jaxfid.explain(scorer, TEXT, labels=LABELS, signals=[signal])
        assert found.segments["size"].tolist() == [0, scale, 2 * scale]


def test_tokens_count_in_their_own_sentence_and_field():
    tokens = spans(*((*one.span(), 1) for one in re.finditer(r" ?[^ ]+", TEXT)))
    assert explained(tokens) == [2, 2, 2]
    assert explained(spans((0, len(TEXT), 24))) == [9, 7, 8]
    options = {"template": "Note: {text}", "fields": ["text"], "system": "Be brief."}
    assert explained(tokens, options=options, field="text") == [2, 2, 2]


def test_gaps_and_lines_that_match_nothing_are_reported():
    table = pd.concat(
        [spans((0, 2, 1), (1, 2, 1), (0, 0, 9), (11, 19, None)), spans((0, 1, 5), row=7)]
    )
    with pytest.warns(UserWarning) as caught:
        np.testing.assert_equal(explained(table), [2, np.nan, np.nan])
    notes = {note.code: note for note in (warning.message.args[0] for warning in caught)}
    assert "(7)" in notes["lines_of_unknown_row"]
    assert all(" has 1 " in note for note in notes.values())
    assert notes.keys() >= {
        *("spans_outside", "no_span", "empty_value", "partial_spans", "overlapping_spans")
    }
    with pytest.warns(UserWarning, match="2 segments with no span, left at 0, in row 0"):
        assert explained(spans((0, 2, 1)), sparse=True) == [1, 0, 0]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (spans((0, 2, 1), (0, 2, 1)), "gives a span again in 1 line"),
        (spans((0, 99, 1)), "ends at 99 in row 0"),
        (spans((0, 2, "high")), "'high' as value"),
        (spans((0.5, 2, 1)), "whole number"),
        (spans((3, 2, 1)), "no less than start"),
        (spans((1, 3, 1), text="It"), "has the text 'It' where row 0 has 't '"),
        (spans((0, 2, 1), turn=3), "no user message at turn 3"),
        (spans((0, 2, 1), model="other"), r"no line for this run.*other than m \(other\)"),
        (spans((0, 2, 1)).drop(columns="end"), "lacks end"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(table, message):
    with pytest.raises(JaxfidError, match=message):
        explained(table)


@pytest.mark.parametrize(
    ("signal", "message"),
    [
        (FunctionSignal("attribution", probe), "would clash"),
        (FunctionSignal("a b", probe), "cannot name"),
        (FunctionSignal("own", probe), "no model to measure"),
        (FunctionSignal("own", lambda *_: [1], models=["a"]), "must give 3 numbers for row 0"),
        (FunctionSignal("own", lambda m, p, s: s["end"][::-1], models=["a"]), "order is in doubt"),
        (TableSignal("own", spans((0, 2, 1))), "whose values"),
        (probe, "FunctionSignal"),
        ("absent.csv", "Cannot read the signal"),
    ],
)
def test_a_mistake_names_its_fix(signal, message):
    with pytest.raises(JaxfidError, match=message):
        jaxfid.explain([model("a"), model("b")], TEXT, labels=LABELS, signals=[signal])


@pytest.mark.parametrize(
    ("file", "save"),
    [
        ("sae.csv", lambda table, file: table.rename(columns=str.title).to_csv(file, sep=";")),
        ("sae.jsonl", lambda table, file: table.to_json(file, orient="records", lines=True)),
        ("sae.parquet", lambda table, file: table.astype(float).set_index("id").to_parquet(file)),
    ],
)
def test_a_table_is_read_however_it_was_saved(file, save):
    table = spans((0, 10, 1.5), (11, 19, -2), (20, 29, 0.25), id=7).drop(columns="row")
    save(table, file)
    assert explained(file, {"key": 7, "text": TEXT}, {"id": "key"}) == [1.5, -2, 0.25]


def test_no_signals_and_signals_that_no_model_has():
    scorer = model("m")
    assert (
        len(jaxfid.score(scorer, [TEXT], labels=LABELS, signals=None, analyses=None).segments) == 3
    )
    with pytest.warns(UserWarning, match="No model gives gradient"):
        jaxfid.explain(scorer, TEXT, labels=LABELS, signals=["gradient"])


def test_a_file_on_the_command_line(cli, tiny_models, tmp_path):
    pd.DataFrame({"key": ["007", "NA"], "text": ["Yes. No.", "Go. Stop."]}).to_csv("rows.csv")
    (tmp_path / "my-sae.csv").write_text("id,start,end,value\nNA,0,9,8\n007,0,4,1\n007,5,8,\n")
    done = cli(
        *("task=custom", "task.path=rows.csv", "task.template='{text}'", "task.labels=[yes,no]"),
        *("task.id=key", f"models=[{tiny_models[1]}]", "analyses=[]", "signals=[my-sae.csv]"),
    )
    values = pd.read_parquet(done.out / "segments.parquet")["my_sae"]
    np.testing.assert_allclose(values, [1, np.nan, 3, 5])
    assert "1 segment with an empty value, left null, in row 007" in done.text


def test_coverage_counts_every_segment_of_a_released_model_that_has_text(
    cli, published_dir, data_dir
):
    """The first release ran its own models on other segments than the signal has values for."""
    small, target = "published:qwen2.5-0.5b-instruct", "published:gpt-4o"
    run = ("+experiment=boolq_published", f"models=[{small},{target}]", "task.limit=20")
    run += ("ablation.scope=all", "analyses=[]")
    segments = pd.read_parquet(cli(*run).out / "segments.parquet")
    own = segments[(segments["model"] == target) & segments["start"].notna()]
    own[["row", "role", "start", "end"]].assign(model=small, value=own["end"]).to_csv("mine.csv")
    table = pd.read_csv(cli(*run, "signals=[mine.csv]").out / "fidelity.csv")
    line = table[(table["metric"] == "cross_mine") & (table["surrogate"] == small)].iloc[0]
    assert line["n"] == own["attribution"].notna().sum()
    assert line["coverage"] == pytest.approx(own["attribution"].notna().mean())


def test_a_main_figure_that_is_missing_is_explained_on_the_screen(cli, tiny_models):
    pd.DataFrame({"text": ["Yes. No. So. Up.", "Go. Stop. Sit. Run."]}).to_csv("rows.csv")
    done = cli(
        *("task=custom", "task.path=rows.csv", "task.template='{text}'", "task.labels=[yes,no]"),
        *("models=[{},{}]".format(*tiny_models), "analyses=[]"),
    )
    assert "No pred: the models share 2 values" in done.text
    assert "No attr" not in done.text
