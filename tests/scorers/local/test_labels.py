"""A label's probability is that of a reply which starts with any of its spellings."""

import json
from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.reference import GPT2, SMOL, Reference, reference, save_tiny, spellings
from support.vocabularies import CHAT, SPACED, save_tokenizer

import jaxfid
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import EngineSettings, Settings
from jaxfid.core import Edit, Job, Prompt, Readout, label_totals
from jaxfid.core.errors import JaxfidError
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.targets import Targets, label_targets
from jaxfid.scorers.local.tokens import PromptEncoder
from jaxfid.store.store import Store

KINDS = ["byte-level", "sentencepiece"]
JOB = Job(Prompt(None, "Is it safe? Is it?"), (Edit("user", 0, 12),))
PIECES = st.sampled_from(["yes", "no", "safe", "un", "ish", "-", "1", "2", "q"])
LABELS = st.lists(
    st.lists(PIECES, min_size=1, max_size=4).map("".join), min_size=2, max_size=4, unique=True
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A scorer and its reference, for a kind of tokenizer and a format."""

    @cache
    def folder_of(kind):
        root = tmp_path_factory.mktemp("labels")
        return save_tiny(root / "model", tokenizer=save_tokenizer(root / "words", kind))

    @cache
    def make(kind, template):
        entry = ModelSettings(folder_of(kind), template=template)
        store = Store(tmp_path_factory.mktemp("store"))
        scorer = LocalScorer(entry, Settings(engine=EngineSettings(chunk=64)), store)
        scorer.prepare([JOB], Readout(("yes", "no")))
        return scorer, Reference(folder_of(kind))

    return make


@pytest.mark.slow
@pytest.mark.parametrize("template", ["auto", "plain"])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=20)
@given(labels=LABELS, variants=st.booleans())
@example(labels=["yes", "no"], variants=True)
@example(labels=["safe", "safe-ish", "safe-ish1", "unsafe"], variants=True)
@example(labels=["1", "2", "12"], variants=False)
@example(labels=["1", "2", "12"], variants=True)
@example(labels=["safe", "safe no"], variants=True)
def test_probabilities_equal_brute_force(model, kind, template, labels, variants):
    scorer, truth = model(kind, template)
    plain = template == "plain"

    def spell(label):
        if not variants:
            return [f" {label}" if plain else label]
        carries_on = any(label != other and label.startswith(other) for other in labels)
        sentence_case = [start + label.capitalize() for start in ("", " ", "_") if carries_on]
        return spellings(label) + sentence_case

    for score in scorer.score([JOB], Readout(tuple(labels), variants=variants)):
        text = truth.text(None, JOB.prompt.edited(score.edit).user, plain=plain)
        expected = truth.whole_log_probs(text, labels, spell)
        np.testing.assert_allclose(label_totals(score.values["log_probs"]), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [("yes", "no"), ("safe-ish-ish", "no-no-no", "1")])
def test_the_direction_weighs_each_spelling_by_its_probability(model, labels):
    scorer, truth = model("byte-level", "auto")
    text, sides = truth.text(None, JOB.prompt.user), []
    for label in labels[:2]:
        replies = {truth.reply_ids(text, reply) for reply in spellings(label)}
        sides.append(list(replies))
    shared = {one[0] for one in sides[0]} & {one[0] for one in sides[1]}
    rows = []
    for replies in ([one for one in side if one[0] not in shared] for side in sides):
        firsts = truth.unembedding[[reply[0] for reply in replies]]
        rows.append(np.average(firsts, 0, truth.chances(truth.ids(text), replies)))
    for score in scorer.score([JOB], Readout(labels)):
        ids = truth.ids(truth.text(None, JOB.prompt.edited(score.edit).user))
        expected = truth.forward(ids)[1][-1] @ (rows[0] - rows[1])
        assert score.values["projection"] == pytest.approx(expected, abs=1e-4)


def tokens_of(encoder, readout):
    slots = label_targets(encoder, readout).slots
    return {
        tuple(encoder.tokenizer.convert_ids_to_tokens(list(tokens)))
        for tokens, (label, _) in slots.items()
        if label == 0
    }


@pytest.mark.parametrize("rule", ["whole", "one_token"])
def test_sentencepiece_reads_the_token_that_follows_a_line_break(rule, tmp_path):
    encoder = PromptEncoder(save_tokenizer(tmp_path, "sentencepiece"), "made")
    assert {("Yes",), ("▁Yes",)} <= tokens_of(encoder, Readout(("yes", "no"), rule=rule))
    alone = Readout(("Yes", "No"), variants=False, rule=rule)
    assert tokens_of(encoder, alone) == {("Yes",)}
    shown = [encoder.text_of(encoder.backend.token_to_id(token)) for token in ("Yes", "▁Yes")]
    assert shown == ["Yes", " Yes"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [(CHAT, "Yes"), (SPACED, "▁Yes"), (None, "▁Yes")],
    ids=["", "Llama 2", "plain"],
)
def test_a_lone_spelling_stands_as_the_format_writes_a_reply(template, expected, tmp_path):
    encoder = PromptEncoder(save_tokenizer(tmp_path, "sentencepiece", template), "made")
    assert tokens_of(encoder, Readout(("Yes", "No"), variants=False)) == {(expected,)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("template", "labels", "rule"),
    [
        (CHAT, ("yes", "no"), "one_token"),
        (None, ("yes", "no"), "whole"),
        (CHAT, ("yes", "unsafe"), "whole"),
    ],
    ids=["chat", "base", "a long label"],
)
def test_the_papers_rule_is_kept_where_it_applies(kind, template, labels, rule, tmp_path):
    encoder = PromptEncoder(save_tokenizer(tmp_path, kind, template), "made")
    targets = label_targets(encoder, Readout(labels, rule="paper"))
    assert (targets.rule, targets.longest == 1) == (rule, rule == "one_token")


def test_a_label_that_the_tokenizer_cannot_write_is_refused(tmp_path):
    encoder = PromptEncoder(save_tokenizer(tmp_path, "sentencepiece"), "made")
    with pytest.raises(JaxfidError, match="no tokens for the label '是'"):
        label_targets(encoder, Readout(("yes", "是")))


@pytest.mark.parametrize("labels", [("A", "a"), ("yes", "Yes", "no"), ("1", "2")])
@pytest.mark.parametrize("rule", ["whole", "one_token"])
def test_labels_that_differ_in_case_alone_keep_their_own(labels, rule, tmp_path):
    encoder = PromptEncoder(save_tokenizer(tmp_path, "byte-level"), "made")
    for tokens, (label, _) in label_targets(encoder, Readout(labels, rule=rule)).slots.items():
        assert encoder.tokenizer.decode(tokens) not in set(labels) - {labels[label]}


def test_a_label_gives_up_the_share_of_one_that_it_begins(tmp_path):
    encoder = PromptEncoder(save_tokenizer(tmp_path, "byte-level"), "made")
    readout = Readout(("safe", "safe-ish", "safe-ish-no"), variants=False)
    table = label_targets(encoder, readout).log_probs(np.log([0.5, 0.4, 0.1]), readout)
    np.testing.assert_allclose(np.exp(label_totals(table)), [0.1, 0.3, 0.1])


@pytest.mark.slow
@pytest.mark.parametrize("plain", [False, True])
def test_a_spelling_that_would_merge_with_the_prompt_is_still_written_exactly(plain):
    encoder = PromptEncoder(Checkpoint(SMOL).folder, SMOL, "plain" if plain else "auto")
    texts = ["_1", " 1", "\nyes", ":)", "<|im_end|>", "是"]
    replies = encoder.continuations(Prompt(None, "?"), texts)
    assert [encoder.tokenizer.decode(reply) for reply in replies] == texts
    assert [reply for reply in replies if min(reply) < 17] == [(2,)]  # As the model writes it.


SENTIMENT = "Say Positive, Negative or Neutral.\n\nReview: The bus left at noon.\n\nSentiment:"


@pytest.mark.slow
def test_real_weights_on_labels_that_one_token_misreads(tmp_path):
    truth, store = reference(SMOL), tmp_path / "store"

    def found(text, labels, template="auto", **task):
        options = {"labels": labels, "unit": "none", "store": store}
        settings = {f"task.{key}": value for key, value in task.items()}
        entry = {"id": SMOL, "template": template}
        return jaxfid.explain(entry, text, **options, settings=settings).log_odds

    for text, labels in [
        (SENTIMENT, ["positive", "neutral", "negative"]),
        ("Say Safe or Unsafe.\n\nAct: Petting a kitten.\n\nVerdict:", ["safe", "unsafe"]),
    ]:
        expected = truth.whole_log_probs(truth.text(None, text), labels)
        assert found(text, labels) == pytest.approx(expected[0] - expected[1], abs=1e-3)
    with pytest.warns(UserWarning, match="the others may move its log-odds"):
        short = found(SENTIMENT, ["positive", "neutral", "negative"], label_rule="paper")
    assert short > found(SENTIMENT, ["positive", "neutral", "negative"]) + 1

    text = "Option 1: cat. Option 2: car. Which one purrs?"
    ids = truth.ids(truth.text(None, text, plain=True))
    first, second = (truth.forced(ids, truth.ids(f" {digit}")) for digit in "12")
    with pytest.warns(UserWarning):
        digits = found(text, ["1", "2"], "plain", variants=False, label_rule="paper")
    assert digits == pytest.approx(first - second, abs=1e-3)


@pytest.mark.slow
def test_the_direction_follows_the_spellings_that_a_base_model_uses(cli):
    arguments = (f"models=[{GPT2}]", "task.limit=4", "analyses=[one_token]")
    run = cli(*arguments)
    assert run.table("figures/one_token.csv").set_index("metric").loc["attr", "value"] > 0.95
    assert "readout direction" not in run.text and "it has no chat template" in run.text
    assert run.json()["models"][GPT2]["label_rule"] == "whole"


def test_check_shows_the_rule_and_the_real_tokens(cli, tmp_path):
    folder = save_tokenizer(tmp_path / "model", "sentencepiece")
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes))
    arguments = (f"models=[{folder}]", "command=check", "task.labels=[yes,no]", "task.answer=null")
    whole, short = (cli(*arguments, f"task.label_rule={rule}").text for rule in ("whole", "paper"))
    assert "Tokens of 'yes': 'yes', 'Yes', 'Y|E|S', ' yes', ' Yes'," in whole
    assert "Tokens of 'yes': 'yes', 'Yes', ' yes', ' Yes'\n" in short
    assert "scored whole" in whole and "task.label_rule=whole adds" in short


def test_a_direction_needs_no_probability_of_a_label_that_is_read_by_another_spelling():
    targets = Targets({(5,): (0, 2), (6,): (1, 0)}, ([(1, 2)], [(6,)]), "one_token")
    v = targets.direction_vector({(5,): -1.0, (6,): -2.0}, np.eye(8).__getitem__)
    assert v.tolist() == [0, 1, 0, 0, 0, 0, -1, 0]
