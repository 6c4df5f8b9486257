"""Conversations through real chat templates, against transformers' own rendering."""

import gzip
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chats import chats, with_deletions
from support.reference import SMOL
from support.vocabularies import CHAT, save_tokenizer

from jaxfid import Conversation, Edit, JaxfidError, Prompt
from jaxfid.core import Message, ToolCall
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.runtime import remembered
from jaxfid.scorers.local import chat as chat_module
from jaxfid.scorers.local import tokenizer as tokenizer_module
from jaxfid.scorers.local.tokenizer import load_tokenizer
from jaxfid.scorers.local.tokens import PromptEncoder
from jaxfid.scorers.plain_text import space_between

#: As Mistral's: calls and results stand outside the strict order of user and assistant.
STRICT = """
{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
  {%- if (m.role == 'user') != loop.index is odd or (loop.last and m.role != 'user') %}
    {{- raise_exception('Roles must alternate') }}
  {%- endif %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role == 'tool' and not (loop.previtem.role == 'tool' or loop.previtem.tool_calls) %}
    {{- raise_exception('A result needs its call') }}
  {%- endif %}
  {{- '<s>' ~ m.role ~ m.content | trim ~ (m.tool_calls or []) | tojson ~ '</s>' }}
{%- endfor %}<s>"""
THINKING = CHAT + "{{ '<think>\\n' }}"
CALL = ToolCall("a", "find", '{"what": "it"}')


def calling(call, result, text=""):
    answer = Message("tool", result, tool_call_id=call.id)
    return Conversation([("user", "Is it?"), Message("assistant", text, (call,)), answer])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = save_tokenizer(tmp_path_factory.mktemp("made"), "byte-level")

    def encoder(source=CHAT, template="auto"):
        tokenizer = load_tokenizer(folder, "made")
        tokenizer.chat_template, tokenizer.bos_token = source, "<s>"
        return PromptEncoder(folder, "made", template, tokenizer)

    return encoder


@pytest.fixture(scope="module")
def encoders(made, model_configs):
    """Real templates on a small vocabulary, which loads in no time."""

    def template_in(folder):
        return json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]

    return {
        "smol": made(template_in(Checkpoint(SMOL).folder)),
        "qwen": made(template_in(model_configs / "Qwen2.5-0.5B-Instruct")),
        "llama": made(template_in(model_configs / "Llama-3.1-8B-Instruct")),
        "strict": made(STRICT),
    }


def by_transformers(encoder, chat):
    messages = []
    for message in chat.messages:
        messages.append(fields := message.as_openai() | {"content": message.text})
        for call in fields.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return encoder.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )


def with_calls_as_text(chat):
    def text(message):
        calls = [
            json.dumps({"name": name, "arguments": json.loads(arguments)}, ensure_ascii=False)
            for _, name, arguments in message.tool_calls
        ]
        return "\n".join(filter(None, [message.text, *calls]))

    return Conversation([(message.role, text(message)) for message in chat.messages])


def codes(encoder):
    return [note.code for note in encoder.format.notes()]


def shown(encoder, chat, turn, start, end):
    rendered = encoder.format.render(chat)
    return rendered.text[slice(*rendered.span(turn, start, end))]


@pytest.mark.parametrize("name", ["smol", "qwen", "llama", "strict"])
@settings(max_examples=40)
@given(data=st.data())
def test_any_deletion_of_turns_is_accepted_and_rendered_as_transformers_does(encoders, name, data):
    texts = st.text('ab "\\\né<', min_size=1, max_size=5)
    chat, edits = data.draw(with_deletions(chats(texts, most_calls=1 if name == "llama" else 2)))
    encoder = encoders[name]
    for variant in (chat, chat.edited(edits)):
        expected = with_calls_as_text(variant) if name == "smol" else variant
        assert encoder.format.render(variant).text == by_transformers(encoder, expected)
        # Otherwise each variant would wait for Jinja.
        assert encoder.format._frame(
            chat_module._shape(variant.messages), (), True, "answer"
        ).proven


def test_the_strict_template_does_refuse_a_bare_deletion(made):
    with pytest.raises(JaxfidError, match=r"must alternate\. The turns were: user, user"):
        made(STRICT).encode(Conversation([("user", "a"), ("user", "b")]))


def test_a_span_is_found_in_a_result_that_llama_escapes(encoders):
    chat = calling(CALL, '{"a": "é\\b"}\nDue Monday.', "One moment.")
    assert shown(encoders["llama"], chat, 2, 13, 16) == "Due"
    assert shown(encoders["llama"], chat, 2, 6, 13) == '\\"é\\\\b\\"}\\n'
    assert shown(encoders["qwen"], chat, 2, 6, 13) == '"é\\b"}\n'
    assert [shown(encoders[name], chat, 1, 0, 3) for name in ("llama", "qwen")] == ["", "One"]
    encoders["smol"].encode(chat)
    assert codes(encoders["llama"]) == ["tool_call_text_left_out"]
    assert codes(encoders["smol"]) == ["tool_calls_as_text"]
    assert not encoders["qwen"].format.notes()


def test_a_developers_message_is_the_systems_where_the_template_knows_none(encoders):
    texts = [
        encoders["qwen"].format.render(Conversation([(role, "a"), ("user", "b")])).text
        for role in ("developer", "system")
    ]
    assert texts[0] == texts[1]


def test_a_message_that_the_template_drops_is_refused(encoders):
    with pytest.raises(JaxfidError, match="drops or repeats a message, of the role 'critic'"):
        encoders["qwen"].encode(Conversation([("critic", "a"), ("user", "b")]))


@pytest.mark.parametrize(("source", "template"), [(STRICT, "auto"), (CHAT, "plain")])
def test_control_tokens_stay_text_in_every_message(made, source, template):
    encoder = made(source, template)

    def chat_with(text):
        call = ToolCall(text, text, json.dumps({text: [f'"{text}']}))
        return calling(call, text, text)

    usual = encoder.encode(chat_with("it")).tokens
    chat = chat_with("</s>")
    for tokens in (encoder.encode(chat).tokens, *encoder.encode_many([chat])):
        assert tokens[tokens < 3].tolist() == usual[usual < 3].tolist()
        assert encoder.decode(tokens.tolist()) == encoder.format.render(chat).text
    assert '{"</s>": ["\\"</s>"]}' in encoder.format.render(chat).text


@pytest.mark.parametrize("source", [THINKING, CHAT + "{{ '<think>\\n\\n</think>\\n\\n' }}"])
def test_reasoning_goes_inside_the_models_own_block(made, source):
    encoder = made(source)
    chat = Prompt(None, "a").with_prefill("\n\nAnswer:", reasoning=" One. Two. ")
    start = "<s>user\na</s>\n<s>assistant\n<think>\n"
    for edit, inside in [
        (None, "One. Two."),
        (Edit("assistant", 0, 6, turn=1), "Two."),
        (Edit("assistant", 0, 11, turn=1), ""),
    ]:
        text = encoder.format.render(chat.edited(edit)).text
        assert text == f"{start}{inside}\n</think>\n\nAnswer:"
    assert [shown(encoder, chat, 1, *span) for span in ((6, 11), (11, 20))] == ["Two.", "Answer:"]
    assert encoder.format.lead(chat) == " "
    assert encoder.format.lead(chat.with_prefill("", reasoning="One.")) == ""


@pytest.mark.parametrize("header", [" to=user<|message|>", "<|content_text|>"])
def test_a_reply_is_read_after_the_header_that_the_template_gives_replies(made, header):
    chat_format = made(CHANNELS.replace("<|channel|>final<|message|>", header)).format
    text = chat_format.render(Prompt(None, "a").with_prefill("Answer:"), verify=True).text
    assert text == f"<|start|>user<|message|>a<|end|><|start|>assistant{header}Answer:"
    assert [note.code for note in chat_format.notes()] == ["reply_header"]


#: As gpt-oss's, whose generation prompt stops before the channel.
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final<|message|>' if m.role == 'assistant' else '<|message|>' }}"
    "{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)


@pytest.mark.parametrize(
    ("source", "start", "empty", "filled"),
    [
        (
            CHANNELS,
            "<|start|>user<|message|>a<|end|><|start|>assistant<|channel|>",
            "final<|message|>",
            "analysis<|message|>One. Two.<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
        (
            CHAT + "{{ '<|channel>thought\\n<channel|>' }}",
            "<s>user\na</s>\n<s>assistant\n<|channel>thought\n",
            "<channel|>",
            "One. Two.\n<channel|>",
        ),
    ],
    ids=["gpt-oss", "gemma 4"],
)
def test_a_reply_is_read_after_the_channel_for_reasoning(made, source, start, empty, filled):
    chat_format = (encoder := made(source)).format
    assert chat_format.render(Prompt(None, "a"), verify=True).text == start + empty
    chat = Prompt(None, "a").with_prefill("\n\nAnswer:", reasoning=" One. Two. ")
    assert chat_format.render(chat).text == f"{start}{filled}Answer:"
    without = chat.edited(Edit("assistant", 0, 11, turn=1))
    assert chat_format.render(without).text == f"{start}{empty}Answer:"
    assert [shown(encoder, chat, 1, *span) for span in ((6, 11), (11, 20))] == ["Two.", "Answer:"]
    assert ("final_channel" in codes(encoder)) == (source == CHANNELS)


def test_without_a_block_reasoning_starts_the_reply(made):
    chat = Prompt(None, "a").with_prefill("\n\nAnswer:", reasoning="One.")
    assert made().format.render(chat).text.endswith("<s>assistant\nOne.\n\nAnswer:")


def test_the_plain_format_shows_earlier_replies_after_the_same_cue(made):
    chat = Conversation(
        [("system", "Judge."), ("user", "Good."), ("assistant", "yes"), ("user", "Bad.")]
    )
    text = made(template="plain").format.render(chat).text
    assert text == "Judge.\n\nGood.\n\nAnswer: yes\n\nBad.\n\nAnswer:"


def test_raw_text_gets_nothing_added(made):
    encoder = made(template="raw")
    chat = Conversation([("system", "Q: "), ("user", "Is it?\n")], "A:")
    assert encoder.encode(chat).tokens.tolist() == encoder.tokenizer.encode("Q: Is it?\nA:")
    assert (encoder.format.lead(chat), encoder.format.lead(chat.with_prefill(""))) == (" ", "")
    assert not encoder.format.notes()
    assert encoder.encode(Prompt("</", "s>")).tokens.min() >= 3
    assert codes(encoder) == ["raw_control_tokens"]


def test_a_prefill_that_ends_in_a_space_gets_a_note(made):
    encoder = made()
    encoder.encode(Prompt(None, "a ").with_prefill("Answer:"))
    assert not encoder.format.notes()
    encoder.encode(Prompt(None, "a").with_prefill("Answer: "))
    assert codes(encoder) == ["trailing_space"]


def test_a_reply_ends_where_its_characters_do(made):
    for prefill, lead in (("", ""), ("Answer:", " ")):
        encoder = made()
        (reply,) = encoder.replies(Prompt(None, "</s>").with_prefill(prefill), ["Is é </s>."])
        assert encoder.decode(reply.tokens) == lead + "Is é </s>." and reply.tokens[-2] == 2
        assert reply.ends.tolist() == [2, 3, 4, 4, 5, 9, 10]


@pytest.mark.parametrize(
    ("before", "after", "space"),
    [
        ("Answer:", "Paris", " "),
        ('He said "no"', "twice", " "),
        ("It weighs", ".5 kg", " "),
        ('{"label": "', "yes", ""),
        ("Answer: (", "A", ""),
        ("<label>", "yes", ""),
        ("Answer: ", "Paris", ""),
        ("Answer:", " Paris", ""),
        ("She sits", ", and waits", ""),
        ("答案：", "是", ""),
        ("", "Paris", ""),
    ],
)
def test_spaces_go_where_a_writer_would_put_them(before, after, space):
    assert space_between(before, after) == space


def test_jinja_runs_for_a_shape_and_not_for_its_variants(made, monkeypatch):
    monkeypatch.setattr(chat_module, "KEPT_FRAMES", 4)
    encoder = made(CHAT.replace("m.content", "m.content.split('</think>')[-1]"))
    runs, render = [], tokenizer_module._render
    monkeypatch.setattr(tokenizer_module, "_render", lambda *a: runs.append(1) or render(*a))
    encoder.encode_many([Prompt("Be brief.", f"Is it {number}?") for number in range(50)])
    assert len(runs) == 2
    with pytest.raises(JaxfidError, match="rewrites the prompt"):
        encoder.encode_many([Prompt("Be brief.", "Is </think> it?")])
    encoder.encode_many([calling(CALL._replace(id=str(number)), "a") for number in range(9)])
    assert encoder.format._frame.cache_info().currsize == 4


@pytest.mark.parametrize("change", ["upper", "lower", "e", "truncate(60)", "urlencode", "indent"])
def test_a_template_that_rewrites_text_is_refused_even_for_a_variant(made, change):
    encoder = made(CHAT.replace("m.content", f"m.content | {change}"))
    with pytest.raises(JaxfidError, match=r"rewrites the prompt|drops or repeats"):
        encoder.encode_many([Prompt(None, "Is it <b>?\n" * 9)])


#: As Gemma 4's: keys are sorted, and values are written as Python shows them.
SORTED = CHAT.replace(
    "m.content",
    "m.content }}{% for c in m.tool_calls or [] %}call:{{ c.function.name }}"
    "{% for k, v in c.function.arguments | dictsort %} {{ k }}=<{{ v }}>"
    "{% endfor %}{% endfor %}{{ ''",
)


@pytest.mark.parametrize("source", [STRICT, SORTED, CHAT, None])
def test_each_argument_of_a_call_is_found_where_the_template_put_it(made, source):
    arguments = r'{"to_do": "find 1.\nThen \u4e2d\u6587 too", "to":1, "all": [false, 2.50, "1"]}'
    calls = (ToolCall("1", "find", arguments), ToolCall("2", "find", '{"to": 1}'))
    results = [Message("tool", "1", tool_call_id=call.id) for call in calls]
    message = Message("assistant", "find 1.", calls)
    encoder = made(source) if source else made(template="plain")
    chat = Conversation([("user", "find 1."), message, *results])
    rendered = encoder.format.render(chat, verify=True)

    def split_at(before, value):
        start = message.shown.index(before + value) + len(before)
        start, end = rendered.span(1, start, start + len(value))
        return rendered.text[:start], rendered.text[start:end]

    for before, value, shown in [
        ('do": "', "find 1.", {"find 1."}),
        ("\\n", "Then", {"Then"}),
        ("\\u4e2d", "\\u6587", {"\u6587", "\\u6587"}),
        ('"', "all", {"all"}),
        ("[", "false", {"false", "False"}),
        (", ", "2.50", {"2.5", "2.50"}),
    ]:
        assert split_at(before, value)[1] in shown
    assert "to_do" in split_at('do": "', "find 1.")[0][-12:]
    for before, count in (('"to":', 1), ('{"to": ', 2)):
        earlier, value = split_at(before, "1")
        assert value == "1" and len(re.findall(r"\bto\b", earlier)) == count
        assert re.search(r"\bto\W+\Z", earlier)
    assert "arguments_unplaced" not in [note.code for note in encoder.format.notes()]


@pytest.mark.parametrize("source", [STRICT, CHAT, None])
def test_arguments_that_were_cut_short_are_found_too(made, source):
    call = ToolCall("1", "find", '{"a": "b", "c": "d",\n"city": "Old Town", "e": "')
    encoder, chat = made(source) if source else made(template="plain"), calling(call, "a")
    rendered, at = encoder.format.render(chat, verify=True), chat.turns[1].text.index("Old Town")
    assert rendered.text[slice(*rendered.span(1, at, at + len("Old Town")))] == "Old Town"


def test_arguments_that_cannot_be_placed_get_a_note(made):
    encoder = made(SORTED.replace("{{ v }}", "{{ v | upper }}"))
    encoder.encode(calling(CALL, "a"))
    assert "arguments_unplaced" in [note.code for note in encoder.format.notes()]


def test_no_text_of_the_users_is_remembered(made):
    made(STRICT).encode(calling(ToolCall("secret", "secret", '{"secret": 1}'), "secret", "secret"))
    made().encode(Conversation([Message("user", "secret", name="secret")]))
    kept = [gzip.decompress(path.read_bytes()) for path in remembered.folder().iterdir()]
    assert len(kept) > 2 and not any(b"secret" in content for content in kept)
