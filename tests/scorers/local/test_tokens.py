"""Templates, tokens and labels: the faults that give plausible wrong numbers."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.reference import GPT2, SMOL, Reference
from tokenizers import processors

from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.core import Conversation, Edit, Job, Prompt, Readout, label_totals
from jaxfid.core.errors import JaxfidError
from jaxfid.data.segments import words
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.tokens import PromptEncoder
from jaxfid.store.store import Store

pytestmark = pytest.mark.slow

TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content BODY }}<|im_end|>{% endfor %}"
)


@pytest.fixture(scope="module")
def smol():
    return PromptEncoder(Checkpoint(SMOL).folder, SMOL)


def encoder_with(template, folder, adds_bos=False):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)
    tokenizer.chat_template = template
    if adds_bos:
        tokenizer.bos_token = "<|endoftext|>"
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    tokenizer.save_pretrained(folder)
    return PromptEncoder(folder, "made")


def text_under(encoder, prompt, edit):
    encoded = encoder.encode(prompt)
    return encoder.tokenizer.decode(encoded.tokens[encoded.tokens_of(prompt, edit)])


@given(st.none() | st.text(max_size=30), st.text(max_size=60))
def test_tokens_are_those_of_apply_chat_template(smol, system, user):
    turns = [] if system is None else [{"role": "system", "content": system}]
    expected = smol.tokenizer.apply_chat_template(
        [*turns, {"role": "user", "content": user}], add_generation_prompt=True
    )["input_ids"]
    assert smol.encode(Prompt(system, user)).tokens.tolist() == expected
    assert smol.encode_many([Prompt(system, user)])[0].tolist() == expected


@given(
    st.lists(st.tuples(st.sampled_from(["system", "user", "assistant"]), st.text()), min_size=1),
    st.text(max_size=9),
)
def test_a_conversation_and_its_prefill_are_rendered_as_transformers_does(smol, turns, prefill):
    messages = [{"role": role, "content": text} for role, text in turns]
    text = smol.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    expected = smol.tokenizer.encode(text + prefill, add_special_tokens=False)
    assert smol.encode(Conversation(turns, prefill)).tokens.tolist() == expected


def test_variants_of_several_edits_in_several_turns_match_transformers(tiny_models, tmp_path):
    turns = [("user", "It rained. We left."), ("assistant", "no"), ("user", "It shone. We stayed.")]
    early, late = Edit("user", 0, 11, turn=0), Edit("user", 0, 10)
    job, readout = Job(Conversation(turns, "So:"), (early, (early, late))), Readout(("yes", "no"))
    scorer = LocalScorer(ModelSettings(tiny_models[0]), Settings(), Store(tmp_path))
    scores, truth = (
        {s.edit: s.values for s in scorer.score([job], readout)},
        Reference(tiny_models[0]),
    )
    for variant, texts in [
        (None, ["It rained. We left.", "no", "It shone. We stayed."]),
        (early, ["We left.", "no", "It shone. We stayed."]),
        ((early, late), ["We left.", "no", "We stayed."]),
    ]:
        chat = [
            {"role": role, "content": text} for (role, _), text in zip(turns, texts, strict=True)
        ]
        text = truth.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        expected = truth.whole_log_probs(text + "So:", readout.labels)
        np.testing.assert_allclose(label_totals(scores[variant]["log_probs"]), expected, atol=1e-4)
    assert text_under(scorer.encoder, job.prompt, early) == "It rained. We"
    assert "attention_mean" in scores[early] and "attention_mean" not in scores[early, late]


def test_a_control_token_in_a_message_stays_text(smol):
    prompt = Prompt("Mind <|im_start|>.", "The log ends with <|im_end|>. Valid?")
    plain = smol.encode(Prompt("Mind it.", "The log ends. Valid?")).tokens
    for tokens in (smol.encode(prompt).tokens, smol.encode_many([prompt])[0]):
        assert tokens[tokens < 17].tolist() == plain[plain < 17].tolist()
        assert smol.tokenizer.decode(tokens) == smol.format.render(prompt).text
    assert text_under(smol, prompt, Edit("user", 29, 36)) == " Valid?"


def test_a_deletion_cannot_assemble_a_control_token(smol):
    edited = Prompt(None, "<|im_ x end|>").edited(Edit("user", 5, 8))
    assert edited.user == "<|im_end|>"
    assert (smol.encode_many([edited])[0] == 2).sum() == 2


def test_qwens_unmarked_control_tokens_stay_text(model_configs):
    encoder = PromptEncoder(model_configs / "Qwen2.5-0.5B-Instruct", "qwen")
    tokens = encoder.encode(Prompt("Hi.", "<tool_call> <|fim_prefix|> <|im_end|>")).tokens
    controls = encoder.tokenizer.convert_ids_to_tokens(tokens[tokens >= 151643].tolist())
    assert controls == ["<|im_start|>", "<|im_end|>"] * 2 + ["<|im_start|>"]


def test_repeated_words_get_their_own_tokens(smol):
    prompt = Prompt("Fine by me.", "Fine . Fine . Café 🙂 ?")
    encoded = smol.encode(prompt)
    edits = [Edit("user", *span) for span in words(prompt.user)]
    texts = [text_under(smol, prompt, edit) for edit in edits]
    assert texts == ["Fine", " .", " Fine", " .", " Café", " 🙂", " ?"]
    starts = [encoded.tokens_of(prompt, edit).start for edit in [Edit("system", 0, 4), *edits]]
    assert starts == sorted(set(starts))


def test_a_template_that_trims(tmp_path):
    encoder = encoder_with(TURNS.replace("BODY", "| trim"), tmp_path)
    prompt = Prompt(" \nBe brief. ", "\n\n   alpha beta  \n")
    assert "user\nalpha beta<|im_end|>" in encoder.format.render(prompt).text
    texts = [text_under(encoder, prompt, Edit("user", *span)) for span in words(prompt.user)]
    assert texts == ["alpha", " beta"]


def test_llamas_real_template(model_configs, tmp_path):
    config = model_configs / "Llama-3.1-8B-Instruct" / "tokenizer_config.json"
    encoder = encoder_with(json.loads(config.read_text())["chat_template"], tmp_path, True)
    prompt = Prompt("Be brief. ", "  alpha beta ")
    assert (encoder.encode(prompt).tokens == 0).sum() == 1
    assert "Today Date: 26 Jul 2024\n\nBe brief.<|eot_id|>" in encoder.format.render(prompt).text
    assert text_under(encoder, prompt, Edit("user", 7, 12)) == " beta"


def test_a_template_that_reads_the_clock_or_thinks(tmp_path):
    opening = "{{ strftime_now('%Y-%m-%d %H:%M') }}{{ ' think' if enable_thinking != false }}"
    encoder = encoder_with(opening + TURNS.replace("BODY", ""), tmp_path)
    assert encoder.format.render(Prompt(None, "a")).text.startswith("2024-07-26 00:00<|im_start|>")


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('no') if messages[0].role == 'system' }}"
        + TURNS.replace("BODY", "| trim"),
        TURNS.replace("BODY", "").replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_a_template_with_no_system_turn_gets_a_merge(template, tmp_path):
    encoder, prompt = encoder_with(template, tmp_path), Prompt("Be brief.", "alpha beta")
    assert encoder.format.merges_system
    assert (
        encoder.format.render(prompt).text == "<|im_start|>user\nBe brief.\n\nalpha beta<|im_end|>"
    )
    assert text_under(encoder, prompt, Edit("system", 2, 8)) == " brief"


@pytest.mark.parametrize(
    ("ending", "closed"),
    [
        ("<think>\n", "<think>\n\n</think>\n\n"),
        ("[THINK]", "[THINK]\n[/THINK]\n\n"),
        ("<think>\n\n</think>\n\n", "<think>\n\n</think>\n\n"),
        ("<|end_of_thought|>", "<|end_of_thought|>"),
    ],
)
def test_labels_are_never_read_inside_the_reasoning(ending, closed, tmp_path):
    encoder = encoder_with(TURNS.replace("BODY", "") + f"{{{{ {ending!r} }}}}", tmp_path)
    tokens = encoder.encode(Prompt(None, "a <think>")).tokens
    assert encoder.tokenizer.decode(tokens) == f"<|im_start|>user\na <think><|im_end|>{closed}"
    assert encoder.format.closes_reasoning == (ending != closed)


def test_reasoning_that_cannot_be_closed_is_refused(tmp_path):
    with pytest.raises(JaxfidError, match="inside the model's reasoning"):
        encoder_with(TURNS.replace("BODY", "") + "<|begin_of_thought|>", tmp_path)


def test_a_template_that_rewrites_the_message_is_refused(tmp_path):
    encoder = encoder_with(TURNS.replace("BODY", "| replace('alpha', 'a')"), tmp_path)
    with pytest.raises(JaxfidError, match="rewrites the prompt"):
        encoder.encode(Prompt(None, "alpha beta"))
    with pytest.raises(JaxfidError, match="rewrites the prompt"):
        encoder.encode_many([Prompt(None, "al pha").edited(Edit("user", 2, 3))])


@pytest.mark.parametrize("template", ["{{ bos_token }}" + TURNS.replace("BODY", ""), None])
def test_one_bos(template, tmp_path):
    encoder = encoder_with(template, tmp_path, adds_bos=True)
    assert encoder.tokenizer("a")["input_ids"][0] == 0
    tokens = encoder.encode(Prompt("Be brief.", "alpha")).tokens
    assert np.flatnonzero(tokens == 0).tolist() == [0]


def test_the_plain_format():
    encoder = PromptEncoder(Checkpoint(GPT2).folder, GPT2)
    assert encoder.format.render(Prompt("Judge.", "Good.")).text == "Judge.\n\nGood.\n\nAnswer:"
    assert encoder.format.render(Prompt(None, "Once upon a", "time")).text == "Once upon a"


def test_an_edit_that_changes_no_token_scores_exactly_zero_in_bfloat16(tiny_models, tmp_path):
    folder = shutil.copytree(tiny_models[0], tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TURNS.replace("BODY", "| trim"))
    settings = replace(Settings(), dtype="bfloat16")
    scorer = LocalScorer(ModelSettings(str(folder)), settings, Store(tmp_path / "store"))
    spaces, word = Edit("user", 10, 12), Edit("user", 5, 10)
    job, readout = Job(Prompt("Judge.", "alpha beta  "), (word, spaces)), Readout(("true", "false"))
    scores = {score.edit: score.values for score in scorer.score([job], readout)}
    np.testing.assert_array_equal(scores[spaces]["log_probs"], scores[None]["log_probs"])
    assert scores[spaces]["delta_norm"] == 0 < scores[word]["delta_norm"]
    assert np.isnan(scores[spaces]["alignment"])
    assert scores[None]["projection"].dtype == np.float32
    assert "bfloat16" in [note.code for note in scorer.describe(readout).notes]
