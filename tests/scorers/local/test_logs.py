"""What logs hold: reasoning, tools and odd rows. transformers renders and scores the reference."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from support.reference import SMOL, Reference, save_tiny, spellings
from support.vocabularies import CHAT, save_tokenizer

from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import EngineSettings, Settings
from jaxfid.core import Conversation, Edit, Job, Message, Prompt, Readout, ToolCall, label_totals
from jaxfid.core.conversation import DEFINITION, Continuation, Tool
from jaxfid.core.readout import EVENT_LABELS, Event
from jaxfid.engine.tree import shared_length
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.scorers.hf.scorer import HfScorer
from jaxfid.scorers.local.earlier import outdated_prompts
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.tokens import PromptEncoder
from jaxfid.scorers.plain_text import call_to
from jaxfid.store.store import Store

pytestmark = pytest.mark.slow

#: As Qwen3's, it keeps only the reasoning that follows the user's last message.
REASONER = """
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}
  {{- raise_exception('One call at a time') if m.tool_calls and m.tool_calls | length > 1 }}
  {{- '<s>' ~ m.role ~ '\\n' }}
  {%- if m.role == 'assistant' %}
    {%- set asked_again = 'user' in messages[loop.index:] | map(attribute='role') | list %}
    {%- set inner = m.content.partition('</think>')[0].split('<think>')[-1] %}
    {%- set thought = m.reasoning_content or (inner if '</think>' in m.content else '') %}
    {{- '<think>\\n' ~ thought.strip('\\n') ~ '\\n</think>\\n\\n' if thought and not asked_again }}
    {{- m.content.split('</think>')[-1].lstrip('\\n') }}
    {%- for call in m.tool_calls or [] %}
      {{- '<tool_call>' ~ call.function.name ~ ' ' ~ call.function.arguments | tojson }}
    {%- endfor %}
  {%- else %}{{ m.content }}{% endif %}
  {{- '</s>\\n' }}
{%- endfor %}
{{- '<s>assistant\\n' ~ ('' if enable_thinking else '<think>\\n\\n</think>\\n\\n') }}"""
#: As Gemma 2's: two speakers in turn, and nothing else.
TWO_SPEAKERS = (
    "{% for m in messages if m.role != 'assistant' %}"
    "{{ raise_exception('No such role') if m.role != 'user' }}{% endfor %}"
    "{% for m in messages %}"
    "{{ raise_exception('Roles must alternate') if (m.role == 'user') != loop.index is odd }}"
    "{% endfor %}"
) + CHAT
ASKED, THOUGHT = ("user", "Is it safe? Say so."), "<think>\nIt is. So yes.\n</think>\n\n"
SCHEMA = {"properties": {"path": {"type": "string", "description": 'A "path". No more.'}}}
TOOLS = (Tool("read", "Reads it. Is safe.", json.dumps(SCHEMA)), Tool("read_all", "Reads all."))
CALL = ToolCall("call12345", "read", '{"path": "a"}')
LABELS = Readout(("yes", "no"), variants=False)


def agent(text="", reasoning="", result="It is.", tools=TOOLS, calls=(CALL,)):
    calling = Message("assistant", text, calls, reasoning=reasoning)
    results = [Message("tool", result, tool_call_id=call.id) for call in calls]
    return Conversation([ASKED, calling, *results], tools=tools)


def deleting(chat, turn, text):
    start = chat.turns[turn].text.index(text)
    return Edit(chat.turns[turn].role, start, start + len(text), turn=turn)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("reasoner")
    words = save_tokenizer(root / "words", "byte-level", REASONER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(words)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>"])
    tokenizer.save_pretrained(words)
    return save_tiny(root / "model", tokenizer=words)


@pytest.fixture(scope="module")
def truth(folder):
    return Reference(folder)


@pytest.fixture(scope="module", params=[LocalScorer, HfScorer])
def scorer(request, folder, tmp_path_factory):
    settings = Settings(dtype="float32", engine=EngineSettings(chunk=448))
    return request.param(ModelSettings(folder), settings, Store(tmp_path_factory.mktemp("store")))


@pytest.fixture(scope="module")
def made(folder, model_configs):
    def encoder(source=REASONER, template="auto"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if source in ("Qwen2.5-0.5B-Instruct", "Llama-3.1-8B-Instruct"):
            config = model_configs / source / "tokenizer_config.json"
            source = json.loads(config.read_bytes())["chat_template"]
        tokenizer.chat_template, tokenizer.bos_token = source, "<s>"
        return PromptEncoder(Path(), "made", template, tokenizer)

    return encoder


def text_of(tokenizer, chat, thinks=False):
    messages = [message.as_openai() | {"content": message.text} for message in chat.messages]
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    tools = [tool.as_openai() for tool in chat.tools] or None
    return tokenizer.apply_chat_template(
        messages, tools, add_generation_prompt=True, tokenize=False, enable_thinking=thinks
    )


def scores_of(scorer, readout, *jobs):
    scores = {score.prompt.key(score.edit): score for score in scorer.score(jobs, readout)}
    return [scores[job.prompt.key(edit)] for job in jobs for edit in job.variants]


def codes(encoder):
    return [note.code for note in encoder.format.notes()]


@pytest.mark.parametrize(
    ("prefill", "response", "opened"),
    [
        ("", THOUGHT + "No.</s>", ""),
        ("<think>\n", "It is.\n</think>\n\nNo.", ""),
        ("", "It is.\n</think>\n\nNo.", "<think>\n"),
    ],
)
def test_a_response_with_reasoning_is_scored_as_written(scorer, truth, prefill, response, opened):
    job = Job(Conversation([ASKED], prefill, response), (Edit("user", 0, 12),))
    for score in scores_of(scorer, Readout(by_token=True), job):
        text = text_of(truth.tokenizer, job.prompt.edited(score.edit), thinks=True)
        expected = truth.forced(truth.ids(text + opened + prefill), truth.ids(response))
        assert score.values["token_log_probs"].sum() == pytest.approx(expected, abs=1e-3)
        assert score.values["token_ends"][-1] == len(response)


@pytest.mark.parametrize("ending", ["<think>\n", "<think>\n\n</think>\n\n"])
def test_a_template_that_opens_reasoning_does_so_once(made, ending):
    chat_format, start = (
        made(CHAT + f"{{{{ {ending!r} }}}}").format,
        "<s>user\na</s>\n<s>assistant\n",
    )
    assert chat_format.render(Prompt(None, "a", THOUGHT)).text == start
    assert chat_format.render(Prompt(None, "a", "So.</think>No.")).text == start + "<think>\n"


def test_reasoning_opens_a_channel_that_the_template_leaves_shut(made):
    chat_format = made(CHAT.replace("m.content", "m.content.split('<|channel>')[0]")).format
    chat = Prompt(None, "a").with_prefill("\n\nAnswer:", reasoning="One.")
    assert chat_format.render(chat).text.endswith("t\n<|channel>thought\nOne.\n<channel|>Answer:")
    assert chat_format.render(Prompt(None, "a")).text.endswith("<s>assistant\n")


def test_labels_that_are_control_tokens_follow_a_prefill_with_tags(scorer, truth):
    chat, labels = Conversation([ASKED], THOUGHT), ("<tool_call>", "</s>")
    (score,) = scores_of(scorer, Readout(labels, variants=False), Job(chat))
    ids = truth.ids(text_of(truth.tokenizer, chat, thinks=True) + THOUGHT)
    expected = [truth.forced(ids, truth.ids(label)) for label in labels]
    np.testing.assert_allclose(label_totals(score.values["log_probs"]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("labels", "more"), [(("1", "10"), []), (("Yes", "Yes No"), ["Yes no", " Yes no", "_Yes no"])]
)
def test_a_label_that_begins_another_is_read_to_its_end(scorer, truth, labels, more):
    def spell(label):
        return spellings(label) + more * (label == labels[1])

    (score,) = scores_of(scorer, Readout(labels), Job(chat := Conversation([ASKED])))
    expected = truth.whole_log_probs(text_of(truth.tokenizer, chat), labels, spell)
    np.testing.assert_allclose(label_totals(score.values["log_probs"]), expected, atol=1e-4)


def test_reasoning_and_tools_in_the_history_equal_transformers(scorer, truth):
    greeted = Conversation([("user", "Hi."), ("assistant", THOUGHT + "Hi. Ask."), ASKED])
    inline, apart = agent(THOUGHT + "Wait."), agent("\n\nWait.", reasoning="\nIt may be.\n")
    jobs = [
        Job(greeted, tuple(deleting(greeted, 1, text) for text in ("It is.", "Hi.", "</think>"))),
        Job(inline, (deleting(inline, 1, "It is. "),)),
        Job(apart, (deleting(apart, 4, " Is safe."), Edit(DEFINITION, 0, 0, "", 5, True))),
    ]
    for score in scores_of(scorer, LABELS, *jobs):
        ids = truth.ids(text_of(truth.tokenizer, score.prompt.edited(score.edit)))
        expected = [truth.forced(ids, truth.ids(label)) for label in LABELS.labels]
        np.testing.assert_allclose(label_totals(score.values["log_probs"]), expected, atol=1e-4)
    assert "reasoning_left_out" in codes(scorer.encoder)
    assert "It may be." in scorer.encoder.format.render(apart).text


@pytest.mark.parametrize("source", [REASONER, "Qwen2.5-0.5B-Instruct", "Llama-3.1-8B-Instruct"])
def test_definitions_are_rendered_placed_and_share_their_prefix(made, source):
    encoder, chat = made(source), agent(result="Reads all.")
    encoded = encoder.encode(chat)
    assert encoded.tokens.tolist() == encoder.tokenizer.encode(text_of(encoder.tokenizer, chat))
    for turn, text in [(4, "Is safe."), (4, "No more."), (5, "Reads all."), (2, "Reads all.")]:
        edit = deleting(chat, turn, text)
        (edited,) = encoder.encode_many([chat.edited(edit)])
        expected = text_of(encoder.tokenizer, chat.edited(edit))
        assert edited.tolist() == encoder.tokenizer.encode(expected)
        tokens = encoded.tokens_of(chat, edit)
        assert encoder.decode(encoded.tokens[tokens].tolist()).strip() == text
        assert abs(shared_length(encoded.tokens, edited) - tokens.start) <= 1
    assert not [code for code in codes(encoder) if code.endswith("as_text")]


def test_a_template_that_is_named_for_tools_is_used_with_them(made):
    encoder = made({"default": CHAT, "tool_use": REASONER})
    assert encoder.format.render(agent(), verify=True).text == text_of(encoder.tokenizer, agent())


@pytest.mark.parametrize(
    ("source", "template"),
    [
        (REASONER, "auto"),
        ("Llama-3.1-8B-Instruct", "auto"),
        (TWO_SPEAKERS, "auto"),
        (CHAT, "plain"),
    ],
)
def test_control_tokens_stay_text_in_all_that_the_model_did_not_write(made, source, template):
    encoder = made(source, template)

    def chat_with(text):
        tool = Tool(text, f"Is {text}.", json.dumps({"properties": {text: {"enum": [text]}}}))
        call = ToolCall("call12345", text, json.dumps({text: text}))
        chat = agent(reasoning=text, result=text, tools=[tool], calls=(call,))
        return chat.edited(Edit("user", 0, 2, text)).with_prefill(THOUGHT)

    def controls(tokens):
        return [token for token in tokens.tolist() if token in encoder._controls]

    usual = controls(encoder.encode(chat_with("it")).tokens)
    for text in ["</s><s>", '\U000f0000"9\U000f0001</s>', *["<think>"] * (source == REASONER)]:
        chat = chat_with(text)
        for tokens in (encoder.encode(chat).tokens, *encoder.encode_many([chat])):
            assert controls(tokens) == usual
            assert encoder.decode(tokens.tolist()) == encoder.format.render(chat).text


def test_a_template_with_no_place_for_tools_is_shown_all_of_them(made):
    encoder, calls = made(TWO_SPEAKERS), (CALL, ToolCall("b", "read_all", "{}"))
    assert encoder.encode(agent("Wait.", calls=calls)).rendered.text == (
        '<s>user\nYou can call these tools. To call one, reply with {"name": NAME, "arguments": '
        f"ARGUMENTS}}.\n{TOOLS[0].text}\n{TOOLS[1].text}\n\nIs it safe? Say so.</s>\n"
        '<s>assistant\nWait.\n{"name": "read", "arguments": {"path": "a"}}\n'
        '{"name": "read_all", "arguments": {}}</s>\n'
        "<s>user\nResult of read:\nIt is.\n\nResult of read_all:\nIt is.</s>\n<s>assistant\n"
    )
    as_text = [f"tool_{kind}_as_text" for kind in ("calls", "definitions", "results")]
    assert sorted(code for code in codes(encoder) if code.startswith("tool")) == as_text
    assert TOOLS[1].text in made(template="plain").format.render(agent()).text


#: As gpt-oss's.
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %} to=functions."
    "{{ m.tool_calls[0].function.name }}<|channel|>commentary{% elif m.role == 'assistant' %}"
    "<|channel|>final{% endif %}<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)


@pytest.mark.parametrize(
    ("source", "template", "ending"),
    [
        ("Qwen2.5-0.5B-Instruct", "auto", 'assistant\n<tool_call>\n{"name": "read_all'),
        ("Llama-3.1-8B-Instruct", "auto", '<|end_header_id|>\n\n{"name": "read_all'),
        (CHANNELS, "auto", "<|end|><|start|>assistant to=functions.read_all"),
        (TWO_SPEAKERS, "auto", '</s>\n<s>assistant\n{"name": "read_all'),
        (CHAT, "plain", "\n\nAnswer: read_all"),
    ],
)
def test_a_call_starts_in_the_formats_own_way(made, source, template, ending):
    encoder, chat = made(source, template), agent().with_completion(call_to("read_all"))
    (reply,) = encoder.replies(chat, [chat.completion])
    assert encoder.decode([*encoder.encode(chat).tokens.tolist(), *reply.tokens]).endswith(ending)


@pytest.mark.parametrize(("tool", "written"), [("read_all", "read_all"), ("read", "read ")])
def test_the_choice_of_a_tool_is_scored_to_the_end_of_its_name(scorer, truth, tool, written):
    readout = Readout(EVENT_LABELS, event=Event("calls", tool))
    job = Job(agent(), (Edit("tool", 0, 3),))
    scorer.prepare([job], readout)
    for score in scores_of(scorer, readout, job):
        ids = truth.ids(text_of(truth.tokenizer, job.prompt.edited(score.edit)))
        does, does_not = label_totals(score.values["log_probs"])
        expected = truth.forced(ids, truth.ids(f"<tool_call>{written}"))
        assert does == pytest.approx(expected, abs=1e-3)
        assert np.logaddexp(does, does_not) == pytest.approx(0, abs=1e-9)


def test_an_odd_row_or_variant_costs_only_itself(scorer):
    parallel = agent(calls=(CALL, CALL._replace(id="b")))
    broken = agent(calls=(CALL._replace(arguments='{"a": "\\ud800"}'),))
    usual = Job(Prompt(None, "Is it?"), (Edit("user", 0, 2),))
    jobs = [Job(parallel, (Edit("user", 0, 2),)), Job(broken), usual]
    scorer.prepare(jobs, LABELS)
    scores = scores_of(scorer, LABELS, *jobs)
    assert [score.status for score in scores] == ["unanswered"] * 3 + ["ok"] * 2
    assert "One call at a time" in scores[0].note and "not valid Unicode" in scores[2].note
    replies = scorer.generate([parallel, usual.prompt], 1)
    assert [reply.status for reply in replies] == ["unanswered", "ok"]


def test_a_variant_that_the_template_rewrites_is_named_among_the_others(made):
    encoder = made(CHAT.replace("m.content", "m.content | replace('alpha', 'a')"))
    kept, rewritten = encoder.encode_each([Prompt(None, "al pha"), Prompt(None, "alpha")])
    assert "al pha" in encoder.decode(kept.tolist()) and "rewrites the prompt" in rewritten


@pytest.mark.parametrize(
    ("prefill", "reply", "written"),
    [
        ("The capital is Par", "is.", "is."),
        ("It is token", "ization", "ization"),
        ("It is well-", "known", "known"),
        ("Score: 0.", "85", "85"),
        ("It is", Continuation("yes"), "yes"),
        ("Answer:", Continuation("**No**"), "**No**"),
        ("The answer is", "yes", " yes"),
        ("The answer is", "Paris", " Paris"),
        ("The answer is", "42", " 42"),
        ("It is a", "long way", " long way"),
        ("The capital is Par", " is", " is"),
    ],
)
def test_a_reply_that_continues_a_word_gets_no_space(smol, prefill, reply, written, tmp_path):
    chat = Conversation([ASKED], prefill, reply)
    assert smol.decode(smol.replies(chat, [reply])[0].tokens) == written
    if written == reply != " is":
        cache = Store(tmp_path).scores("model", LABELS)
        assert outdated_prompts(cache, [Job(chat)], Readout(by_token=True)) == {chat.key()}


@pytest.fixture(scope="module")
def smol():
    return PromptEncoder(Checkpoint(SMOL).folder, SMOL)


def test_a_generated_reply_is_scored_as_it_was_written(cli, folder, truth, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalScorer, "_greedy", lambda *_: iter([truth.ids("yes")]))
    chat = Conversation([ASKED])
    arguments = (*write_log(tmp_path / "log.jsonl", chat), f"models=[{folder}]", "engine.chunk=448")
    run = cli(*arguments, f"task.response_model={folder}", "task.prefill=It is")
    expected = truth.forced(truth.ids(text_of(truth.tokenizer, chat) + "It is"), truth.ids("yes"))
    assert run.table("prompts.parquet")["log_odds"][0] == pytest.approx(expected, abs=1e-4)


def write_log(path, *chats):
    rows = [[message.as_openai() for message in chat.messages] for chat in chats]
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return "task=custom", f"task.path={path}", "task.messages=messages", "analyses=[]"


def test_a_run_names_the_row_that_a_template_rejects(cli, folder, tmp_path):
    greeted = Conversation([("user", "Hi."), ("assistant", THOUGHT + "Hi."), ASKED])
    parallel = agent(calls=(CALL, CALL._replace(id="b")))
    log = write_log(tmp_path / "log.jsonl", parallel, greeted, Conversation([ASKED]))
    arguments = (*log, f"models=[{folder}]", "task.labels=[yes,no]", "engine.chunk=448")
    assert "Left out for this model: 1: row 0" in cli(*arguments, "command=check").text
    run = cli(*arguments)
    assert "One call at a time" in run.text and "in rows 0" in " ".join(run.text.split())
    assert run.table("prompts.parquet")["log_odds"].notna().tolist() == [False, True, True]


def test_only_the_stored_scores_that_have_changed_are_computed_again(
    cli, folder, tmp_path, monkeypatch
):
    replies = (THOUGHT + "No.", "No.")
    chats = [Conversation([ASKED, ("assistant", reply)]) for reply in replies]
    arguments = (*write_log(tmp_path / "log.jsonl", *chats), "task.response=messages")
    arguments += (f"models=[{folder}]", "engine.chunk=448")

    def values(run):
        return run.table("prompts.parquet")["log_odds"].tolist()

    with monkeypatch.context() as earlier:  # The response then followed an empty block.
        earlier.setattr("jaxfid.study.sources.outdated_prompts", lambda *_: ())
        ending = "jaxfid.scorers.local.tokenizer.ChatTemplate.ending_before"
        earlier.setattr(ending, lambda *_: "answer")
        before = values(cli(*arguments))
    opened = cli(*arguments, "command=compare")
    assert values(opened) == before and "1 row are from an earlier" in " ".join(opened.text.split())

    scored, score = [], LocalScorer.score
    monkeypatch.setattr(LocalScorer, "score", lambda *a: scored.extend(a[1]) or score(*a))
    after = values(cli(*arguments))
    assert abs(after[0] - before[0]) > 0.1 and after[1] == before[1]
    for command in ("run", "compare"):
        again = cli(*arguments, f"command={command}")
        assert values(again) == after and "from an earlier" not in " ".join(again.text.split())
    assert [job.prompt.completion for job in scored] == [replies[0]]


@pytest.mark.parametrize(
    ("labels", "changed"),
    [(("1", "10"), False), (("safe", "unsafe"), False), (("a", "a b"), True), (("<a>", "b"), True)],
)
def test_stored_scores_of_labels_are_kept_unless_their_tokens_changed(labels, changed, tmp_path):
    cache = Store(tmp_path).scores("model", readout := Readout(labels))
    assert bool(outdated_prompts(cache, [Job(Prompt(None, "<b>"))], readout)) == changed
