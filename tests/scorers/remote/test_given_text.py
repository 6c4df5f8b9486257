"""A server's tokens, however it shows them, against the offsets of the tokenizer that cut them."""

import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from jaxfid import Conversation, Readout
from jaxfid.scorers.plain_text import Continuation
from jaxfid.scorers.remote.given_text import _BYTE_OF, token_ends
from jaxfid.scorers.remote.readers import Case

TOKENIZER = Tokenizer(models.BPE())
TOKENIZER.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
# These share their first bytes with the characters below, which so get tokens of two and three.
TOKENIZER.train_from_iterator(
    ["ab ab ba é。 🙃 😐 🙄 昨 昭"] * 9,
    trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False),
)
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


@pytest.mark.parametrize(("kind", "sent"), [(Continuation, "Paris"), (str, "Par is")])
def test_a_reply_that_a_model_wrote_follows_its_prefill_with_no_space(rig, kind, sent):
    prompt = Conversation([("user", "The capital?")], "Par", kind("is"))
    reader = rig.scorer(continuation="prompt_logprobs")._reader(Readout(by_token=True))
    assert reader.request(Case(prompt, None)).body["messages"][-1]["content"] == sent
