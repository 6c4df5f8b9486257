"""`api.refresh=N` names the rows that changed label, sets them against chance, and shuts a gate."""

import json
import random
import re
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from support.api_models import text_alone
from support.api_rig import LABELS, codes, jobs, odds
from support.api_servers import log_odds

from jaxfid.scorers.remote.drift import chance_of_gap, labels_have_changed

TEXTS = [f"Ticket {number} is here." for number in range(48)]
WORDS = list(permutations("abcdefgh", 3))
FLIPPED = [5, 6, 20, 47]


def listing(call, value):
    return call.listing([("yes", -np.logaddexp(0, -value)), ("no", -np.logaddexp(0, value))])


def shifted(by, version="m-1", noise=0.0):
    generator = random.Random(0)

    def respond(call):
        reply = listing(call, log_odds(call.user) + by + generator.gauss(0, noise))
        reply.body["model"] = version
        return reply

    return respond


def flipping(rows, seed):
    """Every row is at 0.9 for yes, and those of `rows` for no. Each call has noise of its own."""

    def respond(call):
        number = int(re.search(r"\d+", call.user)[0])
        generator = random.Random(f"{seed} {call.number}")
        value = -2.2 if number in rows else 2.2
        if call.top_k:
            return listing(call, value + generator.gauss(0, 0.3))
        drawn = generator.choices(["yes", "no"], [np.exp(value), 1], k=call.choices)
        return call.several([call.text(label) for label in drawn])

    return respond


@pytest.mark.parametrize(
    ("then", "now", "changed", "calls"),
    [
        (shifted(0), shifted(0), False, 6),
        (shifted(0), shifted(0.5), True, 12),
        (shifted(0), shifted(0, "m-2"), True, 6),
        (shifted(0, noise=0.5), shifted(0.01, noise=-0.5), False, 12),
    ],
)
def test_a_few_prompts_show_a_change_and_move_no_figure(rig, then, now, changed, calls):
    def values(**api):
        return [odds(score) for score in rig.run(jobs(12), concurrency=1, **api)]

    rig.server.respond = then
    before = values()
    rig.server.respond = now
    assert rig.scorer(refresh=6).quote(jobs(12), LABELS).calls == 12
    assert values(refresh=6) == before and rig.info.facts.has_changed is changed
    assert len(rig.calls) == 12 + calls and len({call.user for call in rig.calls[12:]}) == 6
    # The finding stands until the replies are renewed.
    assert values() == before and len(rig.calls) == 12 + calls
    assert rig.info.facts.has_changed is changed
    values(refresh=True)
    assert not rig.info.facts.has_changed


@pytest.mark.parametrize("readout", ["first_token", "sample"])
def test_a_few_rows_that_flip_among_many_are_named(rig, readout):
    def notes(rows, **api):
        rig.server.respond = flipping(rows, 0)
        result = rig.score(TEXTS, "none", readout=readout, concurrency=1, **api)
        return {note.code: note for note in result.notes}

    notes([])
    assert "no_drift" in notes([], refresh=48)
    note = notes(FLIPPED, refresh=48)["drift"]
    assert re.findall(r"row (\d+) from yes to no", note) == list(map(str, FLIPPED))
    assert re.search(r"4 changed label, against [\d.]+ by chance", note)


def test_a_label_that_gives_way_to_one_that_was_never_listed_is_a_change(rig):
    for label, api in (("yes", {}), ("no", {"refresh": 2})):
        rig.server.respond = lambda call, label=label: call.listing([(label, 0.0)])
        rig.run(jobs(2), **api)
    assert list(rig.info.facts.last_check["relabelled"].values()) == [["yes", "no"]] * 2
    assert rig.info.facts.has_changed


def test_a_check_that_a_named_period_rules_out_says_so(rig):
    rig.run(jobs(2))
    rig.run(jobs(2), refresh=2, period=1)
    assert len(rig.calls) == 2 and codes(rig.notes) == ["drift_unchecked"]


@pytest.mark.parametrize("rig", ["openai", "anthropic"], indirect=True)
def test_sampled_replies_are_checked_against_chance(rig):
    def check(respond):
        rig.server.respond = respond
        rig.run(jobs(3), readout="sample", samples=8, refresh=3)
        return rig.info.facts.has_changed

    assert not check(text_alone(LABELS.labels)) and codes(rig.notes) == ["drift_unchecked"]
    assert not check(text_alone(LABELS.labels, seed=1)) and rig.info.facts.last_check
    assert check(lambda call: call.several([call.text("Pass")] * call.choices))


def test_the_test_of_counts_seldom_cries_change():
    generator = np.random.default_rng(0)
    shares = generator.dirichlet([0.5] * 3, (100, 5))
    chances = [chance_of_gap(*generator.multinomial(8, own, (2, 5)))[0] for own in shares]
    assert np.mean(np.array(chances) < 0.1) <= 0.15


@pytest.mark.parametrize("prompts", [5, 48, 300])
def test_the_test_of_labels_seldom_cries_change(prompts):
    generator = np.random.default_rng(0)
    values = generator.normal(0, 2, (500, 1, prompts)) + generator.normal(0, 0.5, (500, 3, prompts))
    shares = 1 / (1 + np.exp(-np.stack([values, -values], axis=-1)))
    assert np.mean([labels_have_changed(*calls) for calls in shares]) <= 0.03


@pytest.mark.slow
def test_a_change_shuts_the_gate_until_the_replies_are_renewed(rig, cli):
    generator = random.Random(0)
    texts = [" ".join(map("".join, generator.sample(WORDS, 8))) for _ in range(200)]
    Path("rows.json").write_text(json.dumps([{"text": text} for text in texts]))
    audit = ("task=custom", "task.path=rows.json", "task.template={text}", "task.labels=[yes,no]")
    audit += (f"api.base_url={rig.url}", "analyses=[]", "ablation.unit=none", "target=openai:a")
    audit += ("models=[openai:a,openai:b]", "audit.require=[prediction]")
    cli(*audit)
    flipped = sorted(texts, key=log_odds)[:2]
    rig.server.respond = lambda call: shifted(8 if call.user in flipped else 0)(call)
    outcome = cli(*audit, "api.refresh=200", fails=True)
    assert outcome.code == 3 and "audit.require is not met" in outcome.text
    changes = outcome.json()["models"]["openai:a"]["last_check"]["relabelled"]
    assert changes == [
        {"row": row, "then": "no", "now": "yes"} for row in sorted(map(texts.index, flipped))
    ]
    assert cli(*audit, fails=True).code == 3
    cli(*audit, "api.refresh=true")
