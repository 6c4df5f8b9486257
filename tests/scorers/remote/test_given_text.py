"""A server's tokens, however it shows them, against the offsets of the tokenizer that cut them."""

import codecs
import re
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import scoring_server
from support.api_servers import Reply
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from jaxfid import Conversation, Edit, Job, Readout
from jaxfid.core.conversation import Continuation
from jaxfid.scorers.remote.given_text import _BYTE_OF, token_ends

TOKENIZER = Tokenizer(models.BPE())
TOKENIZER.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
# These share their first bytes with the characters below, which so get tokens of two and three.
TOKENIZER.train_from_iterator(
    ["ab ab ba é。 🙃 😐 🙄 昨 昭"] * 9,
    trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False),
)
RESPONSE = Readout(by_token=True)
CONTEXT = "Say ab\n"
TEXTS = st.text("ab .\néñ。是🙂Ġ", min_size=1, max_size=12).filter(
    lambda text: text == text.strip()
)


def escaped(token):
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def with_fallback(token):
    return (
        token.decode().replace(" ", "▁")
        if token.isascii()
        else "".join(f"<0x{b:02X}>" for b in token)
    )


STYLES = {
    "alphabet": None,
    "replaced": lambda tokens: [token.decode(errors="replace") for token in tokens],
    "held back": lambda tokens: list(map(codecs.getincrementaldecoder("utf-8")().decode, tokens)),
    "escaped": lambda tokens: list(map(escaped, tokens)),
    "fallback": lambda tokens: list(map(with_fallback, tokens)),
}


def shown_and_ends(text, style):
    encoding = TOKENIZER.encode(CONTEXT + text)
    ends = [end - len(CONTEXT) for _, end in encoding.offsets if end > len(CONTEXT)]
    as_bytes = [bytes(map(_BYTE_OF.get, token)) for token in encoding.tokens]
    assert b"".join(as_bytes) == (CONTEXT + text).encode()
    return STYLES[style](as_bytes) if STYLES[style] else encoding.tokens, ends


@given(TEXTS)
def test_ends_are_the_tokenizers_own(text):
    for style in ("alphabet", "escaped", "fallback"):
        tokens, ends = shown_and_ends(text, style)
        assert token_ends(tokens, text) == ends, style


@given(TEXTS)
def test_parts_of_characters_stay_among_the_characters_that_were_split(text):
    for style in ("replaced", "held back"):
        tokens, ends = shown_and_ends(text, style)
        found = token_ends(tokens, text)
        assert len(found) == len(ends) and found == sorted(found), style
        for one, true in zip(found, ends, strict=True):
            between = text[min(one, true) - 1 : max(one, true)]
            assert one == true or not between.strip().isascii(), style
            assert one == true or not {"a", "b", ".", "\n"} & set(between), style


@pytest.mark.parametrize(
    ("tokens", "text", "ends"),
    [
        (["]", " Yes", " it", " is"], "Yes it is", [3, 6, 9]),  # The template's space.
        (["]", "Yes", "it", "", "1"], " Yes it 1", [4, 7, 8, 9]),  # Lost spaces.
        ([":", " ", "1"], " 1", [1, 2]),
        (["\n", "Yes", "."], " Yes.\n", [4, 6]),  # Trimmed by the template.
        (["\n", "\ufffd", "\ufffd", "\ufffd", "!"], "🙂!", [1, 1, 1, 2]),
        (["\n", "Yes", "<end>"], "Yes", None),
        (["\n", "No", "Yes"], "oYes", None),
        ([None, "es"], "Yes", None),
        (["\n"], "", None),
    ],
)
def test_odd_cases(tokens, text, ends):
    assert token_ends(tokens, text) == ends


def in_pieces(call):
    """Scores its prompt with a vocabulary of a few pieces, and otherwise of single characters."""
    text = scoring_server.text_of(call)
    tokens = re.findall(r" ?(?:Paris|Par|walk|is|yes)|ing|(?s:.)", text)
    listed = [{"0": {"decoded_token": token, "logprob": -len(token)}} for token in tokens]
    return Reply({"prompt_logprobs": listed})


def test_the_servers_vocabulary_says_whether_a_response_carries_on_a_word(rig):
    rig.server.respond, api = in_pieces, {"continuation": "prompt_logprobs"}
    replies = [("It is", "yes"), ("We walk", "ing"), ("In Par", "is"), ("So", Continuation("yes"))]
    work = [
        Job(Conversation([("user", "Well?")], *reply), (Edit("user", 0, 4),)) for reply in replies
    ]
    quoted = rig.scorer(**api).quote(work, RESPONSE).calls
    for _ in range(2):
        scores = rig.run(work, RESPONSE, **api)
        assert len(rig.calls) == quoted == 1 + 8
        values = [score.values["log_probs"][0, 0] for score in scores if score.status == "ok"]
        assert values == [-4, -4, -3, -3, -3, -3]
        assert all("as one token" in score.note for score in scores[4:6])
    sent = {call.body["messages"][-1]["content"] for call in rig.calls if call.user != "Say hello"}
    assert sent == {"It is yes", "We walking", "In Paris", "Soyes"}


def test_a_row_whose_stored_reply_has_the_space_goes_on_with_it(rig, monkeypatch):
    rig.server.respond, api = in_pieces, {"continuation": "prompt_logprobs"}
    prompt = Conversation([("user", "Well?")], "In Par", "is")
    with monkeypatch.context() as earlier:
        earlier.setattr("jaxfid.scorers.remote.given_text.word_forms", lambda *_: ())
        rig.run([Job(prompt)], RESPONSE, **api)
    rig.run([Job(prompt, (Edit("user", 0, 4),))], RESPONSE, **api)
    assert [call.body["messages"][-1]["content"] for call in rig.calls] == ["In Par is"] * 2


@pytest.mark.parametrize("other", [{"refresh": True}, {"extra": {"seed": 1}}])
def test_spaced_replies_stay_readable_after_another_kind_of_run(rig, monkeypatch, other):
    rig.server.respond, api = in_pieces, {"continuation": "prompt_logprobs"}
    work = [Job(Conversation([("user", "Well?")], "We walk", "ing"))]
    with monkeypatch.context() as earlier:
        earlier.setattr("jaxfid.scorers.remote.given_text.word_forms", lambda *_: ())
        rig.run(work, RESPONSE, **api)
    rig.run(work, RESPONSE, **api, **other)
    calls = len(rig.calls)
    (score,) = rig.run(work, RESPONSE, period=1, **api)
    assert score.values["log_probs"][0, 0] == -len(" ing") and len(rig.calls) == calls


@pytest.mark.parametrize("prepares", [True, False])
def test_a_job_takes_the_replies_of_another_that_joined_a_word_meanwhile(rig, prepares):
    rig.server.respond, api = in_pieces, {"continuation": "prompt_logprobs"}
    work = [Job(Conversation([("user", "Well?")], "We walk", "ing"), (Edit("user", 0, 4),))]
    with closing(rig.scorer(**api)) as waiting:
        quoted = waiting.quote(work, RESPONSE).calls
        rig.run(work, RESPONSE, **api)
        if prepares:
            waiting.prepare(work, RESPONSE)
        values = [score.values["log_probs"][0, 0] for score in waiting.score(work, RESPONSE)]
    assert values == [-3, -3] and len(rig.calls) == quoted == 3
