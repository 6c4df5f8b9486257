"""Gradients against torch's autograd, and patches against forward hooks in transformers."""

import os
import pickle

import numpy as np
import pytest
from scipy.integrate import simpson
from support.families import save_case
from support.forks import Fork
from support.parity import SYSTEM, scorer_of
from support.reference import GPT2, STORY, Reference, reference

from jaxfid.config.settings import EngineSettings
from jaxfid.core import Edit, Prompt, Readout, log_odds_of
from jaxfid.engine.gradients import Copies
from jaxfid.scorers.local.scorer import LocalScorer

pytestmark = pytest.mark.slow

CLOSE = {"atol": 1e-3, "rtol": 0}
PROMPT = Prompt(SYSTEM, STORY)
#: Of several tokens each, and the first begins the third.
READOUT = Readout(("the quay", "ice froze", "the quay froze"), variants=False)


def assert_matches(expected, prompt, readout, first_order, edits=(), restored=(), path=None):
    from support.hooks import Hooked

    text = expected.text(prompt.system, prompt.user)
    lead = "" if expected.tokenizer.chat_template else " "
    replies = {expected.reply_ids(text, lead + one): n for n, one in enumerate(readout.labels)}
    hooked, ids = Hooked(expected, replies), expected.ids(text)
    for found, truth in zip(first_order, hooked.slopes(ids), strict=True):
        assert np.abs(truth).max() > 0.02
        np.testing.assert_allclose(found, truth, **CLOSE)
    if path:
        moved, integrated = path
        blank = expected.ids("a _")[-1]
        steps = [hooked.slopes(ids, np.where(moved, x, 1), blank) for x in np.linspace(0, 1, 9)]
        values, slopes, _ = map(np.array, zip(*steps, strict=True))
        np.testing.assert_allclose(
            integrated.parts, simpson(slopes, dx=1 / 8, axis=0) * moved, **CLOSE
        )
        assert integrated.change == pytest.approx(values[-1] - values[0], abs=1e-3)
    for edit, found in zip(edits, restored, strict=True):
        edited = expected.ids(expected.text(prompt.system, prompt.edited(edit).user))
        truth = hooked.restored(ids, edited)
        assert np.ptp(truth) > 0.01
        np.testing.assert_allclose(found, truth, **CLOSE)


# Between them: experts, sinks, windows, soft caps, lent keys and layers' own embeddings.
@pytest.mark.parametrize("case", ["gpt_oss", "gemma4"])
def test_gradients_with_no_room_for_tapes(case, small_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalScorer, "_room_for_tapes", lambda *_: 0)
    folder = save_case(tmp_path / "model", case, small_tokenizer)
    trace = scorer_of(folder, tmp_path).tracer(READOUT, log_odds_of)(PROMPT)
    assert_matches(Reference(folder), PROMPT, READOUT, trace.first_order)


# With such small chunks, patched reads lie in later ones than the original's.
ON_A_MESH = """
import pickle, sys
from pathlib import Path
import jax
jax.config.update("jax_num_cpu_devices", 4)
import jaxfid
from jaxfid.core import log_odds_of

settings = {"mesh.data": 2, "mesh.model": 2, "engine.chunk": 32}
prompt, readout, edits = pickle.loads(Path("work").read_bytes())
trace = jaxfid.load(sys.argv[1], settings=settings)._scorer.tracer(readout, log_odds_of)(prompt)
path = trace.tokens_of(jaxfid.Edit("user", 0, len(prompt.user))), trace.integrated("user", 0, 9)
Path("found").write_bytes(pickle.dumps((trace.first_order, edits, trace.restored(edits), path)))
"""


def test_recurrent_layers_and_experts_on_a_mesh(small_tokenizer, tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = save_case(tmp_path / "model", "qwen3_5_moe_text", small_tokenizer, **layers)
    edits = [Edit("user", 0, 20), Edit("user", 73, 150)]
    (tmp_path / "work").write_bytes(pickle.dumps((PROMPT, READOUT, edits)))
    child = Fork(ON_A_MESH, [folder], tmp_path, dict(os.environ))
    try:
        text = child.communicate()[0]
    finally:
        child.kill()
    assert child.returncode == 0, text
    found = pickle.loads((tmp_path / "found").read_bytes())
    assert_matches(Reference(folder), PROMPT, READOUT, *found)


def test_a_recurrent_model_takes_steps_together_only_where_labels_are_one_token(
    small_tokenizer, tmp_path
):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = save_case(tmp_path / "model", "qwen3_5_moe_text", small_tokenizer, **layers)
    scorer, prompt = scorer_of(folder, tmp_path), Prompt(SYSTEM, STORY[:40])
    for readout, copies in ((READOUT, 1), (Readout(("a", "the"), variants=False), 4)):
        trace = scorer.tracer(readout, log_odds_of)(prompt)
        moved = trace.tokens_of(Edit("user", 0, len(prompt.user)))
        assert Copies.cheapest(trace._branch, int(moved.argmax()), scorer.config).number == copies
    path = moved, trace.integrated("user", 0, 9)
    assert_matches(Reference(folder), prompt, readout, trace.first_order, path=path)


def test_real_weights(tmp_path):
    prompt, edits = Prompt(None, "The soup was cold. Was it good?"), [Edit("user", 0, 19)]
    readout = Readout(("yes", "no"), variants=False)
    trace = scorer_of(GPT2, tmp_path, engine=EngineSettings(32)).tracer(readout, log_odds_of)(
        prompt
    )
    assert_matches(
        reference(GPT2), prompt, readout, trace.first_order, edits, trace.restored(edits)
    )
    found, expected = trace.integrated("user", 0.02, 65), reference(GPT2)
    ids, moved = trace.encoded.tokens, trace.tokens_of(Edit("user", 0, len(prompt.user)))
    ends = [
        expected.forward(one)[0] for one in (ids, np.where(moved, expected.ids("a _")[-1], ids))
    ]
    (yes,), (no,) = expected.ids(" yes"), expected.ids(" no")
    change = np.subtract(*(logits[yes] - logits[no] for logits in ends))
    assert found.change == pytest.approx(change, abs=1e-3)
    assert found.parts.sum() == pytest.approx(change, rel=0.02)
