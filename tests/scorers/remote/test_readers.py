"""Servers whose numbers are not what they seem: listed twice, or scaled."""

import math

import numpy as np
import pytest
from support.api_rig import answer, assert_true_scores, both_sdks, codes, jobs, odds, rows
from support.api_servers import error, log_odds

from jaxfid.core.errors import JaxfidError

# Tokens that are listed twice


@both_sdks
@pytest.mark.parametrize(
    ("masses", "ids", "total"),
    [
        ((0.3, 0.3), (None, None), 0.3),
        ((0.3, 0.3), (0, 0), 0.3),
        ((0.3, 0.3), (0, 7), 0.6),
        ((0.3, 0.2), (None, None), 0.5),
    ],
)
def test_a_token_listed_twice_counts_once(rig, masses, ids, total):
    def respond(call):
        tokens = [*(("yes", math.log(mass)) for mass in masses), ("no", math.log(0.35))]
        return call.listing(tokens, ids=[*ids, 9])

    rig.server.respond = respond
    assert odds(rig.run(jobs(1))[0]) == pytest.approx(math.log(total / 0.35))


@pytest.mark.parametrize("values", [(-0.1, -0.2), (0.0, 0.0), (12.5, -3.0), (math.inf, -3.0)])
def test_a_total_above_one_is_never_accepted(rig, values):
    def respond(call):
        return call.listing(list(zip(("yes", "no"), values, strict=True)))

    rig.server.respond = respond
    with pytest.raises(JaxfidError, match=r"more than 1.*raw log-probabilities"):
        rig.run(jobs(5))
    rig.server.respond = lambda call: (respond if "01" in call.user else answer)(call)
    assert [score.status for score in rig.run(jobs(2), retries=0)] == ["ok", "unanswered"]


def test_rounding_may_lift_the_total_above_one(rig):
    assert odds(rig.read([("yes", 0.0), ("no", -5.5)])) == pytest.approx(5.5)


# Temperature and top_p


def pins(call):
    options = call.body["generationConfig"] if call.gemini else call.body
    return options.get("temperature"), options.get("topP" if call.gemini else "top_p")


def tempered(call):
    """Lists its values after the temperature, which is 0.5 unless it is set."""
    value = log_odds(call.user) / (pins(call)[0] or 0.5)
    return call.listing([("yes", -np.logaddexp(0, -value)), ("no", -np.logaddexp(0, value))])


@both_sdks
def test_a_new_shelf_pins_both(rig):
    rig.server.respond = tempered
    assert_true_scores(rig.score(rows(2)), rows(2))
    assert {pins(call) for call in rig.calls} == {(1, 1)}


@both_sdks
def test_extra_outranks_the_pins(rig):
    own = {"temperature": 0.2, "top_p": None}
    if rig.service == "gemini":
        own = {"generationConfig": {"temperature": 0.2, "topP": None}}
    assert rig.score(rows(1), extra=own).notes == []
    assert {pins(call) for call in rig.calls} == {(0.2, None)}


@pytest.mark.parametrize(
    ("rig", "rejected", "message", "sent"),
    [
        ("openai", [(1, 1), (1, None)], "Unsupported parameter: 'temperature'", (None, 1)),
        ("openai", [(1, 1)], "`temperature` and `top_p` cannot both be specified", (1, None)),
        ("gemini", [(1, 1)], 'Unknown name "topP"', (1, None)),
        ("openai", [(1, 1)], "Bad request", (None, None)),
    ],
    indirect=["rig"],
)
def test_a_rejected_pin_is_given_up_once_and_named(rig, rejected, message, sent):
    rig.server.respond = lambda call: (
        error(400, message) if pins(call) in rejected else answer(call)
    )
    for count in (1, 2):
        found = rig.score(rows(count))
        assert_true_scores(found, rows(count))
        assert codes(found.notes) == ["unpinned"]
    assert [pins(call) for call in rig.calls] == [(1, 1)] + [sent] * 6


@both_sdks
def test_a_released_store_is_extended_as_it_began(rig):
    texts = rows(4)
    rig.server.respond = tempered
    rig.store_as_released(texts[:2], tempered)
    for count, calls in [(2, 0), (3, 1), (4, 2)]:
        found = rig.score(texts[:count], unit="none")
        np.testing.assert_allclose(
            found.prompts["log_odds"] / 2, list(map(log_odds, texts[:count]))
        )
        assert [pins(call) for call in rig.calls] == [(None, None)] * calls
        assert codes(found.notes) == ["unpinned"]


def test_pinned_and_unpinned_replies_are_not_pooled(rig):
    texts = rows(3)
    rig.server.respond = tempered
    rig.score(texts[:2], unit="none")
    rig.store_as_released(texts[2:], tempered)
    found = rig.score(texts, unit="none")
    np.testing.assert_allclose(found.prompts["log_odds"], [*map(log_odds, texts[:2]), math.nan])
    assert codes(found.notes) == ["mixed_versions"]
    assert len(rig.calls) == 2
    found = rig.score(texts, unit="none", update_version=True)
    np.testing.assert_allclose(found.prompts["log_odds"], list(map(log_odds, texts)))
