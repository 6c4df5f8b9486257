"""Gradients against torch's autograd, and patches against forward hooks in transformers."""

import numpy as np
import pytest
from support.families import save_case
from support.parity import SYSTEM, scorer_of
from support.reference import GPT2, STORY, Reference, reference

from jaxfid.config.runtime import EngineSettings
from jaxfid.engine import differentiable
from jaxfid.records import Edit, Prompt, Readout, log_odds_of

pytestmark = pytest.mark.slow

CLOSE = {"atol": 1e-3, "rtol": 0}
#: Of several tokens each, and the first begins the third.
LABELS = ("the quay", "ice froze", "the quay froze")


def both(scorer, expected, prompt, labels):
    from support.hooks import Hooked

    text = expected.text(prompt.system, prompt.user)
    lead = "" if expected.tokenizer.chat_template else " "
    replies = {expected.reply_ids(text, lead + one): n for n, one in enumerate(labels)}
    trace = scorer.tracer(Readout(labels, variants=False), log_odds_of)(prompt)
    return trace, Hooked(expected, replies), expected.ids(text)


def assert_matches(scorer, expected, prompt, labels, edits):
    trace, hooked, ids = both(scorer, expected, prompt, labels)
    for found, truth in zip(trace.first_order, hooked.slopes(ids), strict=True):
        assert np.abs(truth).max() > 0.02
        np.testing.assert_allclose(found, truth, **CLOSE)
    for edit, found in zip(edits, trace.restored(edits), strict=True):
        edited = expected.ids(expected.text(prompt.system, prompt.edited(edit).user))
        truth = hooked.restored(ids, edited)
        assert np.ptp(truth) > 0.01
        np.testing.assert_allclose(found, truth, **CLOSE)


# Between them: sinks, windows, soft caps, lent keys, layers' own embeddings, experts, recurrence.
@pytest.mark.parametrize("case", ["gpt_oss", "gemma4", "qwen3_5_moe_text"])
def test_families(case, small_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(differentiable, "MOST_UNTILED", 0)
    monkeypatch.setattr(differentiable, "TILE", 32)
    folder = save_case(tmp_path / "model", case, small_tokenizer)
    # Patched reads then lie in later chunks than the original's.
    scorer = scorer_of(folder, tmp_path, engine=EngineSettings(96))
    edits = [Edit("user", 0, 20), Edit("user", 73, 150)]
    assert_matches(scorer, Reference(folder), Prompt(SYSTEM, STORY), LABELS, edits)


def test_real_weights(tmp_path):
    scorer = scorer_of(GPT2, tmp_path, engine=EngineSettings(64))
    prompt = Prompt(None, "The soup was cold. Was it good?")
    assert_matches(scorer, reference(GPT2), prompt, ("yes", "no"), [Edit("user", 0, 19)])
