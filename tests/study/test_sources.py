"""Sources of scores: what the settings say of them, and how a run goes through them."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from support import made_up

import jaxfid
from jaxfid import Capabilities, FunctionScorer
from jaxfid.config.settings import Settings
from jaxfid.core import Job, ModelInfo, Note, Score
from jaxfid.core.scorer import score_keys
from jaxfid.library.arguments import run_for
from jaxfid.report.folder import output_folder
from jaxfid.runtime import devices
from jaxfid.store.store import ScoreCache
from jaxfid.study.sources import Source
from jaxfid.study.workspace import Workspace


def test_a_family_comes_from_the_user_a_preset_or_the_architecture(tmp_path):
    def weights(architecture, size):
        return ModelInfo("as stored", True, size, details={"architecture": architecture})

    served = ModelInfo("as stored", False)
    cases = [
        ("openai-community/gpt2", weights("gpt2", 124), "gpt2"),
        ("runs/step-1000", weights("gpt2", 124), "gpt2"),
        ("openai:gpt-4o", served, "gpt"),
        ("openai:gpt-of-my-own", served, "gpt-of-my-own"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", weights("llama", 135), "smollm"),
        ("runs/tuned", weights("llama", 135), "smollm"),
        ("runs/qwen-by-name", weights("llama", 999), "llama"),
        ("runs/other", weights("qwen2", 500), "qwen"),
        ("runs/experts", weights("qwen3_5_moe", 501), "qwen"),
        ("runs/gemma", weights("gemma4", 502), "gemma"),
        ("runs/olmo", weights("olmo3", 503), "olmo"),
        ("runs/phi", weights("phi3", 504), "phi"),
        ("runs/smol", weights("smollm3", 505), "smollm"),
        ("runs/mini", weights("ministral3", 506), "mistral"),
        ("runs/oss", weights("gpt_oss", 507), "gpt-oss"),
        ("runs/neox", weights("gpt_neox", 508), "pythia"),
        ("hf:runs/unknown", weights("starcoder2", 509), "starcoder2"),
        ({"id": "runs/named", "family": "mine"}, weights("mistral", 7), "mine"),
    ]
    workspace = Workspace(Settings(store=str(tmp_path)), models=[entry for entry, _, _ in cases])
    infos = dict(zip(workspace.names, (info for _, info, _ in cases), strict=True))
    found = [info.family for info in workspace.restated(infos).values()]
    assert found == [family for _, _, family in cases]


def test_a_copy_of_scored_weights_goes_by_its_own_path(tmp_path):
    stored = ModelInfo("first", True, 7, details={"id": "runs/first", "adapter": "runs/first"})
    models = ["runs/copy", {"id": "own/base", "adapter": "runs/other"}]
    workspace = Workspace(Settings(store=str(tmp_path)), models=models)
    infos = workspace.restated(dict.fromkeys(workspace.names, stored)).values()
    assert [(one.details["id"], one.details["adapter"]) for one in infos] == [
        ("runs/copy", "runs/copy"),
        ("own/base", "runs/other"),
    ]


class LoggedScores(Source):
    """A new kind of source: scores that some other system logged, with no scorer behind them."""

    def __init__(self, name, folder, log_odds):
        self.name, self.folder, self.log_odds = name, folder, log_odds

    def cache(self, jobs, readout):
        return ScoreCache(self.folder)

    def score(self, cache, jobs, readout):
        with cache.writer(()) as save:
            for job in jobs:
                for edit in job.variants:
                    table = readout.empty_log_probs()
                    table[:, 0] = log_softmax([self.log_odds(job.prompt.edited(edit).user), 0])
                    save(Score(job.prompt, edit, {"log_probs": table}))
        cache.write_info(ModelInfo("logged", open_weights=False, details={"kind": "log"}))

    def notes(self, cache, work, stored_only):
        return [Note("from_a_log", "its scores come from a log", "info")]


def test_a_new_kind_of_source_is_one_class_and_reaches_the_report(tmp_path):
    def log_odds(text):
        return -np.diff(made_up.logits(text))[0]

    logged, twin = LoggedScores("logged", tmp_path / "log", log_odds), made_up.model("twin")
    options = {"labels": made_up.LABELS, "store": tmp_path / "store", "analyses": []}
    rows, out = made_up.rows(8), tmp_path / "out"
    result = jaxfid.compare([logged, twin], rows, out=out, **options)

    segments = result.segments.query("model == 'logged'")
    np.testing.assert_allclose(segments["attribution"], segments["text"].map(log_odds), atol=1e-6)
    attr = pd.read_csv(out / "fidelity.csv").query("metric == 'attr' and statistic == 'r2'")
    np.testing.assert_allclose(attr["value"], [1, 1], atol=1e-6)
    assert "from_a_log" in [note.code for note in result.notes]
    assert "logged: its scores come from a log." in (out / "report.html").read_text()
    assert json.loads((out / "manifest.json").read_text())["models"]["logged"]["kind"] == "log"

    logged.log_odds = None  # Stored scores are read with no call to it.
    (stored,) = run_for([logged, twin], rows, options, {}).execute(stored_only=True)
    pd.testing.assert_frame_equal(stored.study.segment_table(), result.segments)


def test_rounds_score_only_new_variants_and_keep_the_model_loaded(tmp_path):
    events = []

    class Watched(FunctionScorer):
        def close(self):
            events.append("closed")

    scorer = Watched("m", lambda prompt: events.append(prompt.user) or {"yes": -1, "no": -2})
    run = run_for(
        [scorer], ["It rained. We left."], {"labels": ["yes", "no"], "store": tmp_path}, {}
    )
    (work,) = run.plan()
    ((prompt, edits),) = [(job.prompt, job.edits) for job in work.jobs]
    with run.collector.models_kept_loaded():
        for count in (1, 2):
            caches = run.collector.score([Job(prompt, edits[:count])], work.readout)
        whole = "It rained. We left."
        assert [text.strip() for text in events] == [whole, "We left.", "It rained."]
    assert events[3:] == ["closed"]
    assert caches["m"].read(score_keys(work.jobs)).found.all()


def test_a_follower_scores_and_stores_nothing(tmp_path, monkeypatch):
    class Local(FunctionScorer):
        capabilities = Capabilities(local=True)

    monkeypatch.setattr(devices, "is_leader", lambda: False)
    asked = []
    local = Local("local", lambda prompt: asked.append(prompt) or {"yes": -1, "no": -2})
    paid = FunctionScorer("paid", lambda _: pytest.fail("only the leader calls it"))
    options = {"labels": ["yes", "no"], "store": tmp_path / "store"}
    assert (
        run_for([local, paid], ["It rained. We left."], options, {}).execute(
            output_folder(tmp_path)
        )
        == []
    )
    assert len(asked) == 3 and not list(tmp_path.iterdir())
