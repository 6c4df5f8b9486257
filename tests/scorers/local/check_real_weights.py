"""Larger checkpoints against transformers. Too heavy for CI, so pytest runs it only by name:

    pytest -s tests/scorers/local/check_real_weights.py

It downloads 6 GB, and holds one copy of one model at a time, in float32.
"""

from contextlib import closing

import numpy as np
import pytest
from support.reference import STORY, Reference

from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.core import Edit, Job, Prompt, Readout, label_totals
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.store.store import Store

MODELS = ["allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
CLUE = "The ferry sailed on day 10. "
TEXT = f"{5 * STORY}{CLUE}On which day did the ferry sail? Answer with the number alone."
#: The first begins the second, whether that is one token or two.
LABELS = ("1", "10", "41")


@pytest.mark.parametrize("name", MODELS)
def test_labels_and_a_deletion_equal_transformers(name, tmp_path):
    start = TEXT.index(CLUE)
    job = Job(Prompt("Be brief.", TEXT), (Edit("user", start, start + len(CLUE)),))
    scorer = LocalScorer(ModelSettings(name), Settings(dtype="float32"), Store(tmp_path))
    with closing(scorer):
        scorer.prepare([job], readout := Readout(LABELS))
        tables = {score.edit: score.values["log_probs"] for score in scorer.score([job], readout)}
    ours = np.array([label_totals(tables[edit]) for edit in job.variants])

    truth = Reference(name)
    truth.model.config.use_cache = True
    texts = [truth.text("Be brief.", user) for user in (TEXT, TEXT.replace(CLUE, ""))]
    expected = np.array([truth.whole_log_probs(text, LABELS) for text in texts])
    effect, true_effect = (
        np.diff(table[::-1, 1] - table[::-1, 2])[0] for table in (ours, expected)
    )
    print(
        f"\n{name}: {len(truth.ids(texts[0]))} tokens; log-probabilities {ours[0].round(2)}, "
        f"within {np.abs(ours - expected).max():.1e}; attribution {effect:.2f}, within "
        f"{abs(effect - true_effect):.1e}"
    )
    np.testing.assert_allclose(ours, expected, atol=1e-3, rtol=0)
