"""Gradients and patches through a whole run, and the internals in Python."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.reference import reference, spellings

import jaxfid
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.tokens import anchor_in

TEXT = "The soup was cold. We left early. Nobody minded."
SYSTEM = "Answer yes or no."
ALL = "signals=[gradient,attention_gradient,integrated_gradient,patching]"
CLOSE, SPAN = {"abs": 1e-3}, ["start", "end"]


@pytest.fixture
def run(cli):
    texts = [TEXT, "A fine day. The ferry ran.", "It froze. Children walked. Nobody had seen it."]
    rows = [{"text": text, "reply": "It was cold. Sorry."} for text in texts]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = ("task=custom", "task.path=rows.jsonl", "task.template={text}", f"task.system={SYSTEM}")
    return lambda *more, **options: cli(*task, "bootstrap.resamples=20", *more, **options)


def hooked(folder, labels, text, **options):
    from support.hooks import Hooked

    truth = reference(folder)
    replies = {truth.reply_ids(text, one): n for n, own in enumerate(labels) for one in own}
    return Hooked(truth, replies, **options)


def inside(truth, text, start, end):
    """The tokens of a span of the user's message."""
    encoded = truth.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    firsts = [a + (text[a] == " " and b > a + 1) for a, b in encoded["offset_mapping"]]
    return np.isin(np.array(firsts) - text.index(TEXT), range(start, end))


def assert_first_order(found, folder, text, model):
    truth = reference(folder)
    value, *slopes = model.slopes(truth.ids(text))
    assert found.table("prompts.parquet")["log_odds"][0] == pytest.approx(value, **CLOSE)
    for line in found.table("segments.parquet").head(3).itertuples():
        sums = [slope[inside(truth, text, line.start, line.end)].sum() for slope in slopes]
        assert [line.gradient, line.attention_gradient] == pytest.approx(sums, **CLOSE)


def test_the_signals_are_added_to_a_run_and_enter_every_figure(run, tiny_models, monkeypatch):
    first, second = tiny_models
    arguments = (f"models=[{first},{second}]", "task.labels=[yes,no]")
    with monkeypatch.context() as patch:
        patch.setattr(LocalScorer, "tracer", lambda *_: pytest.fail("nothing was asked for"))
        before = run(*arguments, "analyses=[]").table("segments.parquet")
    found = run(*arguments, ALL, "analyses=[own_attention]")
    segments = found.table("segments.parquet")
    pd.testing.assert_frame_equal(segments[before.columns], before)
    assert not any(one["scored"] for one in found.json()["timings"]["models"].values())

    truth = reference(first)
    text = truth.text(SYSTEM, TEXT)
    model, ids = hooked(first, map(spellings, ("yes", "no")), text), truth.ids(text)
    assert_first_order(found, first, text, model)
    lines = segments.head(3)
    edited = truth.ids(truth.text(SYSTEM, TEXT[: lines["start"][1]] + TEXT[lines["end"][1] :]))
    assert lines["patching"][1] == pytest.approx(model.restored(ids, edited), **CLOSE)

    moved, blank = inside(truth, text, 0, len(TEXT)), truth.ids("a _")[-1]
    change = (model.value(ids) - model.value(np.where(moved, blank, ids).tolist())).item()
    assert lines["integrated_change"][0] == pytest.approx(change, **CLOSE)
    gap = lines["integrated_gradient"].sum() - change
    assert lines["integrated_gap"][0] == pytest.approx(gap, **CLOSE)
    points, weights = np.polynomial.legendre.leggauss(24)
    path = [model.slopes(ids, np.where(moved, (1 + x) / 2, 1), blank) for x in points]
    values, slopes, _ = map(np.array, zip(*path, strict=True))
    parts = [weights / 2 @ slopes @ inside(truth, text, *span) for span in lines[SPAN].to_numpy()]
    allowed = 0.02 * np.ptp(values)
    assert [*lines["integrated_gradient"], gap] == pytest.approx([*parts, 0], abs=allowed)
    assert "miss the change that they should add up to" in found.text

    own, other = (segments[segments["model"] == name] for name in tiny_models)
    fidelity = found.table("fidelity.csv").query("statistic == 'r' and surrogate == @first")
    fidelity = fidelity.set_index("metric")["value"]
    costs = found.table("figures/own_attention.csv").query("against == 'attribution'")
    costs = costs[costs["model"] == first].set_index("signal")
    for name in ("gradient", "attention_gradient", "integrated_gradient"):
        sides = other[name], other["attribution"], own["attribution"]
        figures = fidelity[name], fidelity[f"cross_{name}"], costs["r"][name]
        assert figures == pytest.approx([np.corrcoef(own[name], y)[0, 1] for y in sides])
    steps = own.groupby("row")["integrated_steps"].first().mean()
    assert costs["passes"].tolist() == pytest.approx([1, 1, 1, 2, 2, 2 * steps])
    assert 0.5 < costs["deletion_passes"]["gradient"] < 3

    curves = found.table("figures/patching.csv")
    slopes = np.linalg.lstsq(own[["attribution"]], np.stack(own["patching"]))[0][0]
    assert curves[curves["model"] == first]["value"].tolist() == pytest.approx(slopes)
    last = [[restored[-1] for restored in side["patching"]] for side in (own, other)]
    assert curves["value"].iloc[-1] == pytest.approx(np.corrcoef(*last)[0, 1] ** 2)

    monkeypatch.setattr(LocalScorer, "load_decoder", lambda _: pytest.fail("weights were loaded"))
    again = run(*arguments, ALL, "analyses=[]").table("segments.parquet")
    pd.testing.assert_frame_equal(again, segments)


def test_each_budget_of_steps_has_its_own_stored_values(run, tiny_models):
    def segments(most, *more, **options):
        path = ("signals=[integrated_gradient]", "integrated.tolerance=0", "task.limit=1")
        model = (f"models=[{tiny_models[0]}]", "task.labels=[yes,no]", "analyses=[]")
        return run(*model, *path, f"integrated.max_steps={most}", *more, **options)

    for most, command in ((9, "run"), (13, "run"), (9, "compare")):
        found = segments(most, f"command={command}").table("segments.parquet")
        assert found["integrated_steps"].tolist() == [most] * 3
    assert "integrated.max_steps is 8; it must be at least 9" in segments(8, fails=True).text


def test_the_gradient_is_of_the_readout_that_the_run_reports(run, tiny_models):
    import torch

    folder = tiny_models[0]
    common = (f"models=[{folder}]", "task.limit=1", "analyses=[]")
    common += ("signals=[gradient,attention_gradient]",)
    text = reference(folder).text(SYSTEM, TEXT)
    found = run(*common, "task.response=reply")
    assert_first_order(found, folder, text, hooked(folder, [["It was cold. Sorry."]], text))

    # These two share a shelf of scores, and must not share their gradients.
    text, labels = text + "Stars:\n", [["1"], ["3"], ["5"]]
    common += ("task.labels=['1','3','5']", "task.label_rule=one_token", "task.prefill='Stars:\n'")
    assert_first_order(run(*common), folder, text, hooked(folder, labels, text))
    worth = torch.tensor([1, 3, 5]).double()
    model = hooked(folder, labels, text, quantity=lambda totals: totals.softmax(0) @ worth)
    assert_first_order(run(*common, "task.readout=expected"), folder, text, model)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["task.labels=[a,b,c]", "task.readout=choice"], "cannot follow task.readout=choice"),
        (["task.labels=[a,b]", "ablation.method=subsets"], "ablation.method=subsets"),
        (["task.response=reply"], "patching needs one readout position"),
    ],
)
def test_what_cannot_be_followed_is_refused_before_any_work(run, tiny_models, settings, named):
    assert named in run(f"models=[{tiny_models[0]}]", ALL, *settings, fails=True).text
    assert not list(Path().rglob("scores/*/*.parquet"))


def test_a_model_that_transformers_runs_has_none_and_says_so(run, tiny_models):
    models = f"models=[hf:{tiny_models[1]}]"
    found = run(models, ALL, "task.labels=[yes,no]", "task.limit=1", "analyses=[]")
    segments = found.table("segments.parquet")
    assert segments[["gradient", "integrated_gap", "patching"]].isna().all(axis=None)
    assert "only jaxfid's own engine" in " ".join(found.text.split())


def test_a_token_belongs_to_the_word_that_it_spells():
    tokens = ("-known", " cold", " _", ".\n", "\n")
    assert list(map(anchor_in, tokens)) == [1, 1, 1, 0, 0]


def test_the_internals_in_python(tiny_models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, prompt = tiny_models[0], jaxfid.Prompt(SYSTEM, TEXT)
    truth, model = reference(folder), jaxfid.load(folder)
    long = jaxfid.Prompt(SYSTEM, TEXT * 40)
    text = truth.text(SYSTEM, long.user)
    assert model.tokens(long) == truth.ids(text) and len(truth.ids(text)) > 448
    raw = hooked(folder, [["a"]], text).residuals(truth.ids(text)).numpy()
    np.testing.assert_allclose(model.residuals(long, [-1, 3]), raw[:, [-1, 3]], atol=1e-3)
    np.testing.assert_array_equal(model.unembedding(), truth.unembedding)

    sentences = [jaxfid.Edit("user", *span) for span in ((0, 19), (19, 34), (34, 48))]
    owned = [model.tokens(prompt)[own] for own in model.tokens_of(prompt, sentences)]
    texts = ["The soup was cold.", " We left early.", " Nobody minded."]
    assert list(map(model.tokenizer.decode, owned)) == texts

    edits = [jaxfid.Edit("user", 0, 19), jaxfid.Edit("user", 34, 48)]
    found = model.ablate(prompt, [edits[0], edits, set(edits)])
    assert found.tokens[2].tolist() == truth.ids(truth.text(SYSTEM, "We left early. "))
    np.testing.assert_array_equal(found.logits[2], found.logits[3])

    scorer, readout = model._scorer, jaxfid.Readout(("yes", "no"))
    (score,) = scorer.score([jaxfid.Job(prompt)], readout)
    along = found.residuals[0, -1] @ model.direction(prompt, ["yes", "no"])
    assert along == pytest.approx(score.values["projection"], **CLOSE)

    for call, message in [
        (lambda: model.ablate(prompt, ["cold"]), "is no edit"),
        (lambda: model.ablate(prompt, [[jaxfid.Edit("user", 0, 99)]]), "lies outside"),
        (lambda: model.tokens_of(prompt, [jaxfid.Edit("user", 0, 99)]), "lies outside"),
        (lambda: model.tokens([{"role": "user", "content": TEXT}]), "is no prompt"),
        (lambda: model.residuals(prompt, [999]), "positions must be"),
        (lambda: model.unembedding([-1]), "token ids between"),
        (lambda: model.direction(prompt, "no"), "two labels"),
    ]:
        with pytest.raises(jaxfid.JaxfidError, match=message):
            call()


def test_a_loaded_model_does_not_score_for_weights_that_replaced_its_own(tiny_models, tmp_path):
    folder, store = shutil.copytree(tiny_models[0], tmp_path / "tuned"), tmp_path / "store"
    with jaxfid.load(folder, settings={"store": store}) as model:
        os.utime(folder / "model.safetensors", (1, 1))
        with pytest.raises(jaxfid.JaxfidError, match="have changed since it was loaded"):
            jaxfid.explain(model, TEXT, labels=["yes", "no"], store=store)
