"""Whether a reply does something, from as few replies as settle it."""

import pytest
from support.api_models import Dice
from support.api_rig import all_sdks

from jaxfid.core import Edit, Event, Job, Prompt, Readout
from jaxfid.core.errors import JaxfidError
from jaxfid.core.readout import EVENT_LABELS
from jaxfid.scorers.counting import tally

ROOM = {"samples": 8, "reply_tokens": None}
#: Deleting a letter leaves the event alone (a), ends it (b), or makes it a little rarer (c).
JOB = Job(Prompt(None, "abc"), tuple(Edit("user", at, at + 1) for at in range(3)))


def reading(event):
    return Readout(EVENT_LABELS, variants=False, event=Event.parse(event))


def agent():
    """Without c, every fourth reply is prose."""
    written = iter(range(10_000))

    def reply(call):
        if "b" not in call.user or ("c" not in call.user and next(written) % 4 == 0):
            return call.text("Here is the summary.")
        return call.tool_call("send", {"to": "audit@example.com"})

    return lambda call: call.several([reply(call) for _ in range(call.choices)])


def tallies(rig, event, work=(JOB,), **settings):
    scores = rig.run(list(work), reading(event), **ROOM | settings)
    return [tally(score).tolist() for score in scores]


@all_sdks
def test_replies_go_where_the_effect_is_undecided_and_are_paid_for_once(rig):
    def quote():
        return rig.scorer(**ROOM).quote([JOB], reading("calls:send")).calls

    rig.server.respond, quoted = agent(), quote()
    expected = [[32, 0, 0], [8, 0, 0], [0, 8, 0], [24, 8, 0]]
    assert tallies(rig, "calls:send", concurrency=1) == expected
    assert sum(call.choices for call in rig.calls) == 80 and not any(c.top_k for c in rig.calls)
    assert (calls := len(rig.calls)) <= quoted and quote() == 0
    assert tallies(rig, "calls:send") == tallies(rig, "contains:audit@") == expected
    assert tallies(rig, "matches:(?i)^here") == [[b, a, 0] for a, b, _ in expected]
    assert len(rig.calls) == calls


@all_sdks
def test_a_stopped_run_ends_as_a_whole_one_does(rig):
    rig.server.respond = agent()
    with pytest.raises(JaxfidError, match="cap"):
        tallies(rig, "calls:send", caps={"max_calls": 4}, concurrency=1)
    assert [sum(counts) for counts in tallies(rig, "calls:send", concurrency=1)] == [32, 8, 8, 32]
    assert sum(call.choices for call in rig.calls) == 80


def test_the_quote_bounds_a_noisy_run_whose_rows_share_variants(rig):
    dice = Dice()

    def respond(call):
        said = dice.of(call).choices(["90 days", "14 days"], k=call.choices)
        return call.several([call.text(text) for text in said])

    rig.server.respond, work = respond, [JOB, Job(Prompt(None, "bc"), (Edit("user", 0, 1),))]
    quoted = rig.scorer(**ROOM).quote(work, reading("contains:90")).calls
    counts = tallies(rig, "contains:90", work)
    assert sum(counts[0]) == sum(counts[4]) == 32 and (calls := len(rig.calls)) <= quoted
    assert tallies(rig, "contains:90", work) == counts and len(rig.calls) == calls


def test_a_reply_that_is_cut_short_is_no_evidence_against(rig):
    def respond(call):
        texts = ["It is 90 days, and", "It is"] * call.choices
        return call.several([call.text(text, cut_off=True) for text in texts[: call.choices]])

    rig.server.respond = respond
    assert tallies(rig, "contains:90 days", [Job(JOB.prompt)]) == [[16, 0, 16]]
    assert 4096 in rig.calls[0].body.values()
    with pytest.raises(JaxfidError, match=r"Raise api\.reply_tokens from 4096"):
        tallies(rig, "contains:14 days", [Job(Prompt(None, str(row))) for row in range(9)])


def test_a_blocked_prompt_holds_up_no_variant(rig):
    rig.server.respond = lambda call: call.blocked() if call.user == "abc" else agent()(call)
    scores = rig.run([JOB], reading("calls:send"), **ROOM)
    assert [score.status for score in scores] == ["unanswered", "ok", "ok", "ok"]
