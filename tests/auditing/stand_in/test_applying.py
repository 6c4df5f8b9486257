"""From an audit to new rows, in Python and on the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import logsumexp
from sklearn.metrics import r2_score
from support import made_up
from support.api_servers import as_openai

import jaxfid
from jaxfid.core import digest

ROWS = made_up.rows(220)
OLD, NEW = ROWS[0:160:2], ROWS[1:160:2]
QUICK = {"bootstrap.resamples": 20}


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
    assert 0.85 < ((found["lo"] <= truth) & (truth <= found["hi"])).mean() < 0.96
    tops = found.assign(size=np.abs(truth)).groupby("row")["size"].idxmax()
    assert found.loc[tops].query("trusted")["top"].mean() > 0.85
    assert found["id"].unique().tolist() == [str(row["size"]) for row in NEW]

    file = audit.stand_in.save(tmp_path)
    assert "has part" not in file.read_text()
    free = jaxfid.apply(tmp_path, pd.DataFrame(NEW[:5]), models=[near()], store=store).segments
    assert (free["calls"] == 0).all()
    np.testing.assert_allclose(free["predicted"], found["predicted_no_call"][: len(free)])


def test_rows_unlike_the_audited_ones_are_named_and_not_trusted(audit, store):
    long = made_up.rows(1, sentences=12)[0]
    with pytest.warns(UserWarning, match=r"1 row \(20\), by: length"):
        found = jaxfid.apply(audit.stand_in, [*NEW[:20], long], models=[near()], store=store)
    assert [note.code for note in found.notes] == ["unfamiliar_rows"]
    assert found.segments.query("not familiar")["row"].unique().tolist() == [20]
    assert not found.segments.query("row == 20")["trusted"].any()
    assert found.segments["trusted"].any()

    # As long as the audited ones, and with the same spread of scores.
    topic = [row["text"].replace("Item", "Wolf").replace("has part", "ate hare") for row in NEW]
    with pytest.warns(UserWarning, match="never saw .*, 6 words that are far commoner"):
        found = jaxfid.apply(audit.stand_in, topic[:20], models=[near()], store=store)
    assert [note.code for note in found.notes] == ["shifted_rows"]
    assert not found.segments.filter(like="trusted").any(axis=None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": []}, "needs near.*Name it in models"),
        ({"target": made_up.model("other")}, "is for target, not other"),
        ({"settings": {"task.labels": ["no", "yes"]}}, "another task.labels"),
        ({"settings": {"ablation.unit": "word"}}, "another ablation.unit: sentence"),
        ({"settings": {"stand_in.precision": 0.99}}, "another stand_in.precision: 0.85"),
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
def test_it_sets_aside_the_audits_own_dominant_kind_also_on_new_rows(tmp_path, template, tag):
    def asking(name, r2):
        return made_up.model(
            name, r2, change=lambda v, text: v + np.array([9 * ("Why" in text), 0])
        )

    data = [row | {"question": f"Why {row['size']}."} for row in ROWS[:40]]
    options = {"labels": made_up.LABELS, "template": template, "settings": QUICK}
    models = [asking("near", 0.97)]
    audit = jaxfid.audit(models, data, target=asking("target", 1), store=tmp_path, **options)
    assert audit.stand_in.figures["dominant"][0] == audit.top["without"][1]

    file = audit.stand_in.save(tmp_path)
    saved = json.loads(file.read_text())
    assert saved["fits"]["0"]["trust"]["dominant"] == tag
    found = jaxfid.apply(file, data[:5], models=models, store=tmp_path).segments
    assert found["dominant"].tolist() == found["text"].str.contains("Why").tolist()

    # Format 2 named a place in a message.
    saved["fits"]["0"]["trust"]["dominant"] = "first user"
    content = {key: one for key, one in saved.items() if key not in ("checksum", "format_version")}
    file.write_text(json.dumps(content | {"checksum": digest(content), "format_version": 2}))
    found = jaxfid.apply(file, data[:5], models=models, store=tmp_path).segments
    assert found["dominant"].tolist() == (found["ordinal"] == 0).tolist()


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
        assert "3 prompts, with no call" in free.text and "Warning: These" not in free.text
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
