"""Sets a local model against transformers, on a prompt's ablations or on any tree of variants."""

import numpy as np
import pytest
from hypothesis import strategies as st

from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.core import Edit, Job, Prompt, Readout, label_totals
from jaxfid.data.segments import sentences
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.store.store import Store
from support.reference import token_attention

SYSTEM = "You judge reviews. Reply with true or false."
QUESTION = "Fine . Fine . Café 🙂 ? Did the ferry run?"
TOKENS = st.integers(20, 22)


@st.composite
def variant_sets(draw, longest=60):
    """Each sequence is an earlier one with any span deleted or replaced, so all shapes of tree
    arise: copies, prefixes, extensions and forks at the root."""
    sequences = [
        draw(st.lists(TOKENS, min_size=draw(st.sampled_from([1, longest // 2])), max_size=longest))
    ]
    for _ in range(draw(st.integers(0, 8))):
        parent = draw(st.sampled_from(sequences))
        start = draw(st.integers(0, len(parent)))
        end = draw(st.integers(start, len(parent)))
        sequences.append(parent[:start] + draw(st.lists(TOKENS, max_size=6)) + parent[end:] or [20])
    return sequences


def scorer_of(name, tmp_path, **settings):
    return LocalScorer(ModelSettings(str(name)), Settings(**settings), Store(tmp_path / "store"))


def assert_matches(scorer, expected, user, most_edits):
    """Log-odds, attributions, residuals and the three attention scores, within 1e-3."""
    prompt = Prompt(SYSTEM, user)
    spans = sentences(user)
    edits = [Edit("system", *sentences(SYSTEM)[0])]
    edits += [Edit("user", *span) for span in spans[:: max(len(spans) // most_edits, 1)]]
    job, readout = Job(prompt, tuple(edits)), Readout(("true", "false"), rule="one_token")
    scores = {score.edit: score.values for score in scorer.score([job], readout)}
    variants = [prompt.edited(edit) for edit in job.variants]
    sequences = [expected.ids(expected.text(one.system, one.user)) for one in variants]
    activations = scorer.engine()(sequences)

    text = expected.text(SYSTEM, user)
    offsets = expected.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    starts, ends = np.array(offsets["offset_mapping"]).T
    given = ("true", "false") if expected.tokenizer.chat_template else (" true", " false")
    v = np.subtract(*(expected.unembedding[expected.ids(label)[0]] for label in given))
    for index, (edit, ids) in enumerate(zip(job.variants, sequences, strict=True)):
        logits, residuals, attention = expected.forward(ids)
        np.testing.assert_allclose(activations.logits[index], logits, atol=1e-3, rtol=0)
        np.testing.assert_allclose(activations.residuals[index], residuals, atol=1e-3, rtol=0)
        rows = activations.attention[index]
        np.testing.assert_allclose(rows[..., : len(ids)], attention[:, :, -1], atol=1e-3, rtol=0)
        assert not rows[..., len(ids) :].any()

        totals, values = expected.label_log_probs(logits, readout.labels), scores[edit]
        np.testing.assert_allclose(label_totals(values["log_probs"]), totals, atol=2.5e-4, rtol=0)
        if edit is None:
            original, by_token = residuals[-1], token_attention(attention)
            continue
        change = original - residuals[-1]
        assert values["delta_norm"] == pytest.approx(np.linalg.norm(change), abs=1e-3)
        cosine = change @ v / np.linalg.norm(change) / np.linalg.norm(v)
        if np.linalg.norm(change) < 1e-5 * np.linalg.norm(original):  # Beyond a sliding window.
            assert np.isnan(values["alignment"])
        else:
            assert values["alignment"] == pytest.approx(cosine, abs=1e-3)
        at = text.index(prompt.message(edit.role))
        overlapping = (starts < at + edit.end) & (ends > at + edit.start)
        for key, weights in by_token.items():
            # Rollout can be as small as 1e-6, so the relative error is what tells.
            wanted = weights[overlapping].sum()
            assert abs(values[key] - wanted) <= min(1e-3, 1e-3 * wanted + 1e-12), key
    return len(sequences[0])
