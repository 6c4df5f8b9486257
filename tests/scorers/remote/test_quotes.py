"""A quote is what the run then does, and takes time that is linear in a conversation's turns."""

import pytest
from support.api_rig import LABELS, answer

from jaxfid import Conversation, Edit, Job
from jaxfid.core import hashing
from jaxfid.store.store import Store

SETTINGS = [{}, {"repeat": True}, {"readout": "sample", "samples": 4, "samples_per_call": 2}]


def chat(length):
    turns = [(("user", "assistant")[turn % 2], f"Türn {turn:03}. Go on.") for turn in range(length)]
    edits = tuple(Edit(role, 0, 9, "ü", turn=turn) for turn, (role, _) in enumerate(turns))
    return Job(Conversation(turns), edits)


@pytest.fixture
def bodies(monkeypatch):
    """Every request that is written out for its key."""
    written, usual = [], hashing._json

    def recording(content):
        if b'"messages"' in (text := usual(content)):
            written.append(text)
        return text

    monkeypatch.setattr(hashing, "_json", recording)
    return written


@pytest.mark.parametrize("api", SETTINGS)
@pytest.mark.parametrize(("turns", "written"), [(9, 10), (201, 1)])
def test_only_a_short_conversations_variants_are_written_out(rig, bodies, api, turns, written):
    assert rig.scorer(**api).quote([chat(turns)], LABELS).calls >= turns + 1
    assert len(bodies) == written


@pytest.mark.parametrize("api", SETTINGS)
def test_a_long_conversation_gets_the_quote_that_its_requests_give(rig, monkeypatch, api):
    quick = rig.scorer(**api).quote([chat(41)], LABELS)
    monkeypatch.setattr("jaxfid.scorers.remote.quotes._MANY_TURNS", 1000)
    assert quick == rig.scorer(**api).quote([chat(41)], LABELS)


def test_what_is_stored_of_a_long_conversation_is_not_quoted(rig, bodies):
    rig.server.respond, whole = answer, chat(21)
    scores = rig.run([Job(whole.prompt, whole.edits[:15])])
    quote = rig.scorer().quote([whole], LABELS)
    assert (quote.calls, quote.cached) == (6, 16)

    with Store(rig.store).scores(rig.scorer().fingerprint(), LABELS).writer(()) as add:
        for score in scores:
            add(score)
    bodies.clear()
    assert rig.scorer().quote([whole], LABELS) == quote and len(bodies) == 1 + 6
    rig.run([whole])
    assert len(rig.calls) == 16 + 6


def test_stored_replies_with_no_scores_are_looked_for_only_so_far(rig, bodies, monkeypatch):
    monkeypatch.setattr("jaxfid.scorers.remote.quotes._MOST_WRITTEN_TURNS", 210)
    rig.server.respond = answer
    for turns, written in [(21, 10), (41, 5)]:
        rig.run([chat(turns)])
        bodies.clear()
        quote = rig.scorer().quote([chat(turns)], LABELS)
        assert len(bodies) == quote.cached == 1 + written
        assert (quote.calls, quote.note.code) == (turns - written, "quote_unchecked")
