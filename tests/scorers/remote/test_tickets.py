"""Whole audits of a router with five labels, of which two share their first word."""

import math
import random

import numpy as np
import pytest
from support.api_models import QUEUES, chances, in_json, text_alone

import jaxfid

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

SENTENCES = [
    *("I was charged twice.", "My password is refused.", "Please delete my data."),
    *("The export crashes.", "Could you add a dark theme?", "Thanks for your help."),
]
GENERATOR = random.Random(0)
#: Some are near-copies, whose replies are still drawn apart.
TICKETS = [f"Order {number} is mine. {GENERATOR.choice(SENTENCES)}" for number in range(60)]


def audit(rig, own=None, **api):
    def copy(prompt):
        return {label: math.log(p) for label, p in chances(prompt.user, QUEUES).items()}

    options = rig.options(**api) | {"labels": list(QUEUES)}
    options["settings"] |= {"analyses": [], "task.readout": "choice", **(own or {})}
    return jaxfid.compare([rig.id, jaxfid.FunctionScorer("copy", copy)], TICKETS, **options)


def test_against_a_server_that_replies_in_json(rig):
    rig.server.respond = in_json(QUEUES)
    found = audit(rig, {"task.reply_field": "queue"})
    for table, column in ((found.prompts, "log_odds"), (found.segments, "attribution")):
        served, true = (table[table["model"] == one][column].to_numpy() for one in (rig.id, "copy"))
        known = np.isfinite(served)
        assert 0.5 < known.mean() < 1
        np.testing.assert_allclose(served[known], true[known], atol=1e-9)
    # The likeliest label is named only where the two accounts' share cannot hide it.
    chosen = found.prompts[found.prompts["model"] == rig.id]["chosen"]
    likeliest = [max(QUEUES, key=chances(text, QUEUES).get) for text in TICKETS]
    assert chosen.fillna(dict(zip(chosen.index, likeliest, strict=True))).tolist() == likeliest
    (note,) = [note for note in found.notes if note.code == "unsettled_labels"]
    assert "Account Access, Account Closure" in note


def test_against_a_server_that_gives_text_alone(rig):
    rig.server.respond = text_alone(QUEUES)
    found = audit(rig, readout="sample", samples=16)
    own = found.prompts[found.prompts["model"] == rig.id]
    assert (own.filter(like="count_").sum(axis=1) == 16).all() and own["log_odds"].isna().all()
    figures = found.fidelity.query("statistic == 'r2'").dropna(subset="value")
    assert set(figures["metric"]) == {"sampled_pred", "sampled_attr"}
    assert (figures["value"] > 0.8).all()
