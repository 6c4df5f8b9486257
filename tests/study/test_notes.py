"""Notes on labels and directions that would otherwise mislead."""

from dataclasses import replace

import numpy as np
import pytest
from support.studies import invented

from jaxfid.store.parts import Records
from jaxfid.study.notes import model_notes

STUDY = invented(models=1).study


def notes_of(scores):
    count = len(scores.log_odds)
    records = Records(np.ones(count, bool), np.full(count, "ok"), np.full(count, None), {})
    return {note.code: note for note in model_notes(STUDY, scores, records, range(count))}


@pytest.mark.parametrize(
    ("slope", "noise", "warned"), [(1, 0.1, False), (1, 5, True), (-1, 0, True)]
)
def test_a_direction_that_explains_little_is_named(slope, noise, warned):
    (scores,) = STUDY.models.values()
    drops = slope * scores.attribution + noise * np.random.default_rng(0).normal(size=120)
    original = scores.original | {"projection": np.zeros((40, 1))}
    scores = replace(
        scores, original=original, edited=scores.edited | {"projection": -drops[:, None]}
    )
    assert ("weak_direction" in notes_of(scores)) == warned


@pytest.mark.parametrize(("ratio", "expected"), [(np.e - 1, "1.00"), (0.01, None)])
def test_spellings_that_go_unread_are_named_where_they_may_matter(ratio, expected):
    (scores,) = STUDY.models.values()
    bounds = scores.prediction() + np.array([-np.inf, np.log(ratio)])
    notes = notes_of(replace(scores, original=scores.original | {"unread_log_probs": bounds}))
    assert expected in notes["unread_spellings"] if expected else "unread_spellings" not in notes
