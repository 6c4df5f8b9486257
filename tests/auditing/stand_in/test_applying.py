"""From an audit to new rows, in Python and on the command line."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import logsumexp
from sklearn.metrics import r2_score
from support import made_up
from support.api_servers import as_openai

import jaxfid
from jaxfid.auditing.top import Kind
from jaxfid.core import digest
from jaxfid.report.sections import kind_name
from jaxfid.report.terminal import print_results

ROWS = made_up.rows(300)
OLD, NEW = ROWS[:220], ROWS[220:]
QUICK = {"bootstrap.resamples": 20}
SMALL_AUDIT = pytest.mark.filterwarnings("ignore:This stand-in is from")


def spied(name, prompts, **how):
    function = made_up.model(name, **how).function
    return jaxfid.FunctionScorer(name, lambda one: prompts.append(one.user) or function(one))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def audit(store):
    options = {"labels": made_up.LABELS, "template": "{text}", "system": "Judge.", "store": store}
    return jaxfid.audit([near()], OLD, target=made_up.model("target"), settings=QUICK, **options)


def near():
    return made_up.model("near", 0.97)


def test_new_rows_are_explained_with_one_call_each_or_with_none(audit, store, tmp_path):
    asked = []
    found = jaxfid.apply(
        audit.stand_in, NEW, models=[near()], target=spied("target", asked), store=store, id="size"
    ).segments
    assert asked == [row["text"] for row in NEW]
    truth = [-np.diff(made_up.logits(text))[0] for text in found["text"]]
    assert r2_score(truth, found["predicted"]) > 0.95
    inside = (found["lo"] <= truth) & (truth <= found["hi"])
    assert 0.83 < inside.groupby(found["row"]).all().mean() < 0.98
    tops = found.assign(size=np.abs(truth)).groupby("row")["size"].idxmax()
    assert found.loc[tops, "top"].mean() > 0.8
    assert not found.filter(regex="trusted|familiar").any(axis=None)
    assert found["id"].unique().tolist() == [str(row["size"]) for row in NEW]

    file = audit.stand_in.save(tmp_path)
    assert "has part" not in file.read_text()
    free = jaxfid.apply(tmp_path, pd.DataFrame(NEW[:5]), models=[near()], store=store).segments
    assert (free["calls"] == 0).all()
    np.testing.assert_allclose(free["predicted"], found["predicted_no_call"][: len(free)])


def tickets(count, first=0, decisive=0):
    """The longest sentence is the first. The target heeds only the one that is urgent."""
    texts = []
    for row in range(first, first + count):
        parts = [f"Case {words(row, 0)} {words(row, 1)}", f"Case {words(row, 2)}"]
        parts[decisive] += " urgent"
        texts.append(". ".join(parts) + ".")
    return texts


def words(*key):
    letters = np.random.default_rng(key).choice(list("abcdefghijklmnop"), (3, 5))
    return " ".join(map("".join, letters))


def test_a_failed_audit_offers_no_stand_in_and_applying_it_says_so_first(cli, tmp_path, capfd):
    def heeding(_, text):
        return made_up.logits(text) / 20 + [3 * ("urgent" in text), 0]

    target, models = made_up.model("target", change=heeding), [made_up.model("unrelated", 0)]
    options = {"labels": made_up.LABELS, "store": tmp_path, "settings": QUICK, "analyses": []}
    audit = jaxfid.audit(models, tickets(60), target=target, out=tmp_path / "out", **options)
    assert audit.stand_in.figures["r2"][0] > 0.9  # By length alone.
    print_results(audit._results)
    page = (tmp_path / "out" / "report.html").read_text()
    for text in (capfd.readouterr().out, page, repr(audit), audit._repr_html_()):
        assert "stand-in" not in text.lower() and "command=apply" not in text
    assert "failed audit" in repr(audit.stand_in)

    with pytest.warns(UserWarning, match="from a failed audit"):
        found = jaxfid.apply(tmp_path / "out", tickets(6, 60, 1), models=models, store=tmp_path)
    assert found.notes[0].code == "failed_audit"
    assert found.segments.query("top")["ordinal"].tolist() == [0] * 6  # All are wrong.
    assert not found.segments.filter(regex="trusted|familiar").any(axis=None)
    Path("new.csv").write_text("text\nOne. Two.\n")
    run = cli("command=apply", f"stand_in.path={tmp_path}/out", "task.path=new.csv", fails=True)
    assert run.text.index("from a failed audit") < run.text.index("needs unrelated")


def test_a_stand_in_is_offered_only_if_its_own_models_qualify_and_the_gate_is_met(audit, store):
    assert audit.stand_in.sentences and audit.stand_in.section(audit._results.study, "").command
    options = {"labels": made_up.LABELS, "template": "{text}", "system": "Judge.", "store": store}
    models, target = [near(), made_up.model("far", 0.05)], made_up.model("target")
    for settings in ({"stand_in.models": ["far"]}, {"audit.require": ["cross-level"]}):
        stand_in = jaxfid.audit(
            models, OLD, target=target, settings=QUICK | settings, analyses=[], **options
        ).stand_in
        assert stand_in.predictor().outcome == "fails" and not stand_in.sentences


def test_near_copies_share_a_fold(tmp_path):
    """The candidate tells the prompts apart and knows nothing else, so a fit can only memorise."""

    def blind_to_numbers(name, r2):
        function = made_up.model(name, r2).function
        return jaxfid.FunctionScorer(
            name, lambda prompt: function(SimpleNamespace(user=re.sub(r"\d", "", prompt.user)))
        )

    def copies(rows, times):
        return [
            f"Ticket {100 + 5 * row + copy} {words(row, 0)} {words(row, 1)}. {words(row, 2)}."
            for row in rows
            for copy in range(times)
        ]

    models, target = [blind_to_numbers("unrelated", 0)], blind_to_numbers("target", 1)
    options = {"labels": made_up.LABELS, "settings": QUICK, "analyses": [], "store": tmp_path}
    audit = jaxfid.audit(models, copies(range(40), 5), target=target, **options)
    held_out = audit.stand_in.figures.query("predictor == 'stand-in' and calls == 0").iloc[0]
    assert held_out["prompts"] == 40 and held_out["r2"] < 0.05
    with pytest.warns(UserWarning, match="This stand-in is from"):
        found = jaxfid.apply(
            audit.stand_in, copies(range(40, 140), 1), models=models, store=tmp_path
        )
    table = found.segments
    truth = [-np.diff(made_up.logits(re.sub(r"\d", "", text)))[0] for text in table["text"]]
    assert r2_score(truth, table["predicted"]) > -0.15
    assert ((table["lo"] <= truth) & (truth <= table["hi"])).groupby(
        table["row"]
    ).all().mean() > 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": []}, "needs near.*Name it in models"),
        ({"target": made_up.model("other")}, "is for target, not other"),
        ({"settings": {"task.labels": ["no", "yes"]}}, "another task.labels"),
        ({"settings": {"ablation.unit": "word"}}, "another ablation.unit: sentence"),
        ({"settings": {"stand_in.coverage": 0.99}}, "another stand_in.coverage: 0.9"),
        ({"intervention": str.upper}, "had no intervention"),
        ({"labels": ["a", "b"]}, "Unknown option 'labels'"),
        ({"data": [[("user", "Hi.")]]}, "filled a template"),
    ],
)
def test_what_would_give_other_numbers_is_refused(audit, store, arguments, message):
    with pytest.raises(jaxfid.JaxfidError, match=message):
        jaxfid.apply(audit.stand_in, **{"data": NEW, "models": [near()]} | arguments, store=store)


@pytest.mark.slow
def test_new_rows_get_the_audits_integrated_gradients(tiny_models, tmp_path):
    target, settings = made_up.model("target"), QUICK | {"integrated.max_steps": 9}
    options = {"target": target, "store": tmp_path}
    with pytest.warns(UserWarning):
        audit = jaxfid.audit(
            [str(tiny_models[0])],
            made_up.rows(32, sentences=2),
            labels=made_up.LABELS,
            signals=["integrated_gradient"],
            analyses=[],
            settings=settings,
            **options,
        )
        notes = " ".join(jaxfid.apply(audit.stand_in.save(tmp_path), NEW[:2], **options).notes)
    assert "9 steps on average" in notes and "No model gives" not in notes
    assert len(list(tmp_path.glob("scores/*/signals/integrated_gradient.*"))) == 1
    with pytest.raises(jaxfid.JaxfidError, match=r"another integrated\.max_steps: 9"):
        jaxfid.apply(audit.stand_in, NEW[:2], settings={"integrated.max_steps": 17}, **options)


@SMALL_AUDIT
def test_another_model_behind_the_same_name_is_noticed(tmp_path, monkeypatch):
    def judge(id):
        return {"id": id, "name": "judge"}

    options = {"store": tmp_path, "settings": QUICK}
    with as_openai(monkeypatch):
        audit = jaxfid.audit(
            [near()],
            made_up.rows(30, 2),
            target=judge("openai:old"),
            labels=made_up.LABELS,
            **options,
        )
        with pytest.warns(UserWarning, match="judge is now new.*, and was old"):
            jaxfid.apply(
                audit.stand_in,
                made_up.rows(1, 2),
                models=[near()],
                target=judge("openai:new"),
                **options,
            )


def test_a_file_is_checked_and_brings_no_server(audit, store, tmp_path):
    file = audit.stand_in.save(tmp_path / "saved.json")
    text = file.read_text()
    saved = json.loads(text)
    saved["recipe"]["entries"]["near"] = {"id": "openai:m", "api": {"base_url": "http://127.0.0.1"}}
    content = {key: one for key, one in saved.items() if key not in ("checksum", "format_version")}
    for changed, message in {
        text[:-99]: "cut short",
        json.dumps(saved): "has changed",
        json.dumps(saved | {"format_version": 0}): "another version",
        json.dumps(saved | {"checksum": digest(content)}): "Name it in models",
    }.items():
        file.write_text(changed)
        with pytest.raises(jaxfid.JaxfidError, match=message):
            jaxfid.apply(file, NEW, store=store)
    with pytest.raises(jaxfid.JaxfidError, match="no stand-in at"):
        jaxfid.apply(tmp_path, NEW, store=store)


@pytest.mark.parametrize(
    ("template", "tag"),
    [("{text} {question}", "field question"), ("{text} Why so.", "field (fixed text)")],
)
@SMALL_AUDIT
def test_it_sets_aside_the_audits_own_dominant_kind_also_on_new_rows(tmp_path, template, tag):
    def asking(name, r2):
        return made_up.model(
            name, r2, change=lambda v, text: v + np.array([9 * ("Why" in text), 0])
        )

    data = [row | {"question": f"Why {row['size']}."} for row in ROWS[:40]]
    options = {"labels": made_up.LABELS, "template": template, "settings": QUICK}
    models = [asking("near", 0.97)]
    audit = jaxfid.audit(models, data, target=asking("target", 1), store=tmp_path, **options)
    assert audit.stand_in.figures["dominant"][0] == kind_name(Kind(*tag.split(" ", 1)))

    file = audit.stand_in.save(tmp_path)
    saved = json.loads(file.read_text())
    assert saved["dominant"] == tag
    found = jaxfid.apply(file, data[:5], models=models, store=tmp_path).segments
    assert found["dominant"].tolist() == found["text"].str.contains("Why").tolist()

    # Format 2 named a place in a message.
    saved["fits"]["1"]["trust"], saved["promises"] = {"dominant": "first user"}, {"coverage": 0.9}
    content = {key: one for key, one in saved.items() if key not in ("checksum", "format_version")}
    file.write_text(json.dumps(content | {"checksum": digest(content), "format_version": 2}))
    with pytest.warns(UserWarning, match="from an earlier version"):
        found = jaxfid.apply(file, data[:5], models=models, store=tmp_path).segments
    assert found["dominant"].tolist() == (found["ordinal"] == 0).tolist()


@SMALL_AUDIT
def test_among_many_labels_it_explains_the_targets_choice(store):
    labels = ["red", "green", "blue"]
    models = [made_up.model("close", 0.98, labels), made_up.model("target", 1, labels)]
    options = {"labels": labels, "store": store, "settings": QUICK}
    stand_in = jaxfid.audit(models, OLD[:40], target=models[1], **options).stand_in
    assert set(stand_in.figures["calls"]) == {1}
    with pytest.raises(jaxfid.JaxfidError, match="needs one call"):
        jaxfid.apply(stand_in, NEW, models=models, store=store)
    found = jaxfid.apply(stand_in, NEW[:15], models=models, target="target", store=store).segments

    def lead(logits, label):
        return logits[label] - logsumexp(np.delete(logits, label))

    truth = []
    for line in found.itertuples():
        whole, part = (made_up.logits(t, labels=3) for t in (NEW[line.row]["text"], line.text))
        assert line.explained == labels[whole.argmax()]
        truth.append(lead(whole, whole.argmax()) - lead(whole - part, whole.argmax()))
    assert r2_score(truth, found["predicted"]) > 0.9


@pytest.mark.slow
def test_the_command_needs_only_the_audits_folder_and_the_rows(cli, tiny_models, monkeypatch):
    pd.DataFrame(OLD[:32]).assign(ok="yes").to_csv("old.csv")
    pd.DataFrame(OLD[29:32]).to_csv("new.csv")
    task = ["task=custom", "task.template=Say: {text}", "task.labels=[yes,no]", "task.answer=ok"]
    weights = shutil.copytree(tiny_models[0], Path("tuned")) / "model.safetensors"
    models = [f"models=[{{id: {weights.parent}, name: tiny, template: plain}},openai:m]"]
    with as_openai(monkeypatch) as server:
        run = cli(*task, *models, "target=openai:m", "task.path=old.csv", "analyses=[]")
        held_out = run.table("stand_in.parquet")
        assert held_out.columns[:7].tolist() == [
            *("row", "role", "ordinal", "predicted", "lo", "hi", "trusted")
        ]
        assert held_out["predicted"].notna().all()
        assert len(run.table("stand_in.csv")) == 6
        server.calls.clear()
        own = ["command=apply", f"stand_in.path={run.out}", "task.path=new.csv"]
        free = cli(*own)
        assert "3 prompts, with no call" in free.text and free.text.count("stand-in is from") == 1
        assert not server.calls
        called = cli(*own, *task, *models, "target=openai:m", "audit.until=settled", "store=fresh")
        called = called.table("estimates.parquet")
        assert len(server.calls) == 3
    expected = free.table("estimates.parquet")["predicted"]
    np.testing.assert_allclose(called["predicted_no_call"], expected, atol=1e-3)
    assert "stand_in.path=FOLDER" in cli("command=apply", fails=True).text
    assert "task.path=FILE" in cli(*own[:2], fails=True).text
    assert Path(run.out / "stand_in.json").stat().st_size < 500_000

    entry, target = {"id": "tuned", "name": "tiny", "template": "plain"}, made_up.model("target")
    options = {"template": "Say: {text}", "labels": ["yes", "no"], "settings": QUICK}
    with pytest.warns(UserWarning):
        earlier = jaxfid.audit([entry], OLD[:32], target=target, **options)
    save_file({name: 2 * one for name, one in load_file(weights).items()}, weights)
    assert "The weights of tiny have changed" in cli(*own, fails=True).text
    with pytest.raises(jaxfid.JaxfidError, match="The weights of tiny have changed"):
        jaxfid.apply(earlier.stand_in, NEW)
