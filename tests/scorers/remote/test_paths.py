"""Labels of several tokens and labels in JSON, against models whose probabilities are known."""

import json
import math
import random

import numpy as np
import pytest
from support.api_models import QUEUES, chances, in_json, listed_along, words
from support.api_rig import LABELS, answer, both_sdks, jobs
from support.api_servers import Call

import jaxfid
from jaxfid.core import Conversation, Job, Prompt, Readout, label_totals
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.remote.paths import place_of
from jaxfid.scorers.remote.provider import Response
from jaxfid.store.store import Store

NAN = math.nan
IN_FIELD = Readout(QUEUES, reply_field="queue")


@pytest.fixture
def read(rig):
    """What is read from one reply of a model, with no server. `|` stands between tokens."""
    scorer = rig.scorer(readout="path")

    def reading(replies, path, readout, top_k=20):
        reader = scorer._reader(readout)
        request = reader._request(prompt := Prompt(None, "?"), prompt)
        tokens = {tuple(text.split("|")): chance for text, chance in replies.items()}
        reply = listed_along(Call(0, "", {}, {"top_logprobs": top_k}), tokens, path.split("|"))
        return reader.read(request, Response(200, reply.body), prompt)

    return reading


def probabilities(values):
    return np.exp(label_totals(np.asarray(values)))


TICKETS = {
    "account| access": 0.4,
    "account| closure": 0.1,
    "account| manager": 0.1,
    "billing": 0.25,
    "technical| support": 0.15,
}
UNSAFE = {"un|safe": 0.3, "un|sure": 0.1, "safe": 0.59, "The": 0.01}
PIECES = {"a|cc| b": 1e-9, "a|nd": 0.7, "acc| b": 0.05, "acc| c": 0.05, "dd": 0.2}
FOUR = ("account access", "account closure", "billing", "technical support")


@pytest.mark.parametrize(
    ("replies", "path", "labels", "expected"),
    [
        (TICKETS, "account| access", FOUR, [0.4, 0.1, 0.25, 0.15]),
        (TICKETS, "account| manager", FOUR, [0.4, 0.1, 0.25, 0.15]),
        (TICKETS, "billing", FOUR, [NAN, NAN, 0.25, 0.15]),
        # Spellings add up, unless much of a label may lie on a branch that was not followed.
        ({"a1| b": 0.5, "A1| b": 0.4, "c": 0.1}, "c", ("a1 b", "c"), [0.9, 0.1]),
        (
            {"ab| c": 0.01, "Ab| c": 0.9, "e": 0.09},
            "ab| c",
            ("ab c", "ab d", "e"),
            [NAN, NAN, 0.09],
        ),
        # A part of a word settles nothing, and does no harm beside the whole word.
        ({"un|safe": 0.3, "safe": 0.7}, "safe", ("safe", "unsafe"), [0.7, NAN]),
        (UNSAFE, "un|sure", ("safe", "unsafe"), [0.59, 0.3]),
        # A word that comes out in pieces, beside its own token.
        (PIECES, "a|cc| b", ("acc b", "acc c", "dd"), [NAN, NAN, 0.2]),
        ({"I| see": 0.5, "Invoice": 0.1, "Other": 0.4}, "Other", ("Invoice", "Other"), [0.1, 0.4]),
        ({"B|illing": 0.5, "billing": 0.01, "x": 0.49}, "x", ("billing", "x"), [NAN, 0.49]),
        ({"contr|adiction": 0.3, "yes": 0.7}, "yes", ("yes", "contradiction"), [0.7, NAN]),
        ({"This| is": 0.3, "Rose": 0.7}, "Rose", ("Rose", "Thistle"), [0.7, NAN]),
        # Nor does a word with which any sentence may begin.
        ({"The| answer": 0.3, "Abba": 0.7}, "Abba", ("Abba", "The Who"), [0.7, NAN]),
        ({"The| Who": 0.3, "Abba": 0.7}, "The| Who", ("Abba", "The Who"), [0.7, 0.3]),
        ({"I|'d say": 0.3, "yes": 0.7}, "yes", ("yes", "I don't know"), [0.7, NAN]),
        ({"A|) x": 0.3, "B|) y": 0.7}, "B|) y", ("A) x", "B) y"), [0.3, 0.7]),
        ({"Nothing": 0.5, "No": 0.2, "Not| sure": 0.3}, "Nothing", ("no", "not sure"), [0.2, 0.3]),
        # One label begins another.
        ({"a|.": 0.3, "a": 0.1, "a| b": 0.6}, "a| b", ("a", "a b"), [0.4, 0.6]),
        ({"a": 0.3, "a| b": 0.6, "c": 0.1}, "c", ("a", "a b", "c"), [NAN, NAN, 0.1]),
        ({"1|.": 0.3, "1|0": 0.6, "2": 0.1}, "2", ("1", "2", "10"), [NAN, 0.1, NAN]),
        ({"1": 0.3, "10": 0.6, "2": 0.1}, "2", ("1", "2", "10"), [0.3, 0.1, 0.6]),
        ({"1|0": 0.6, "1": 0.3, "2": 0.1}, "1|0", ("1", "2", "10"), [0.3, 0.1, 0.6]),
        ({"1": 0.8, "11": 0.1, "2": 0.1}, "1", ("1", "2", "10"), [0.8, 0.1, NAN]),
        ({"A|A": 0.6, "A|.": 0.3, "B": 0.1}, "A|A", ("A", "AA", "B"), [0.3, 0.6, 0.1]),
        ({"A|A": 0.6, "A|.": 0.3, "B": 0.1}, "B", ("A", "AA", "B"), [NAN, NAN, 0.1]),
        ({"4|.|5": 0.5, "4|.| So": 0.45, "4": 0.05}, "4|.|5", ("4", "4.5"), [0.5, 0.5]),
        # The reply ends within a label.
        ({"good": 0.5, "good| news": 0.2, "bad": 0.3}, "good", ("good news", "bad"), [NAN, 0.3]),
    ],
)
def test_what_a_path_settles(read, replies, path, labels, expected):
    found = read(replies, path, Readout(labels))
    np.testing.assert_allclose(probabilities(found.log_probs), expected)


def test_a_missing_label_is_bounded_by_its_shared_start(read):
    found = read(TICKETS, "billing", Readout(FOUR), top_k=2)
    np.testing.assert_allclose(probabilities(found.log_probs), [NAN, NAN, 0.25, NAN])
    assert np.exp(found.floor[[0, 1, 3]]) == pytest.approx([0.85, 0.85, 0.25])
    assert found.more["unsettled"] == pytest.approx([0.6])


def test_a_word_forced_out_in_pieces_is_missing_if_its_own_token_may_be_unlisted(read):
    replies = {"T|ech": 1e-9, "T|he": 0.5, "Other": 0.4, "Tech": 0.1}
    for top_k, expected in [(2, NAN), (3, 0.1)]:
        found = read(replies, "T|ech", Readout(("Tech", "Other")), top_k)
        np.testing.assert_allclose(probabilities(found.log_probs), [expected, 0.4])


def test_a_stem_settles_its_label(read):
    found = read({"un|safe": 0.3, "safe": 0.7}, "safe", Readout(("safe", "unsafe"), ("safe", "un")))
    np.testing.assert_allclose(probabilities(found.log_probs), [0.7, 0.3])


@pytest.mark.parametrize(
    ("start", "labels", "preceded"),
    [
        ('{"|a|":| "|', ("yes", "no"), False),
        ('```|json|\n|{|\n | "|a|":"|', ("yes", "no"), False),
        ('{"|a|":| "', ("yes", "no"), False),  # The quote and the label are one token.
        ('{"|why|":| "|\\"|a|\\":| no|",| "|b|":| {"|a|":| 1|},| "|a|":| "|', ("yes", "no"), True),
        ('{"|a|":| ', ("true", "false"), False),
        ('{"|a|":| |', ("4", "5"), False),
    ],
)
def test_a_label_is_read_where_it_stands_in_json(read, start, labels, preceded):
    end = '|"}' if start.rstrip("|").endswith('"') else "|}"
    replies = {f"{start}{labels[0]}{end}": 0.6, f"{start}{labels[1]}{end}": 0.2, "Sorry": 0.2}
    found = read(replies, next(iter(replies)), Readout(labels, reply_field="a"))
    np.testing.assert_allclose(probabilities(found.log_probs), [0.75, 0.25])
    assert found.more["preceded"] == [preceded]


def test_a_label_that_shares_a_token_with_its_quote_is_not_lost(read):
    replies = {'{"a":| "|yes|"}': 0.3, '{"a":| "no|"}': 0.69, '{"a":| "|no|"}': 0.01}
    found = read(replies, '{"a":| "|yes|"}', Readout(("yes", "no"), reply_field="a"))
    np.testing.assert_allclose(probabilities(found.log_probs), [0.3, 0.7])


def test_a_field_is_found_as_a_json_parser_finds_it():
    generator = random.Random(0)

    def made_up(depth):
        if not depth:
            return generator.choice(['"b": "x"', "{", "\\", 1, None, "é]"])
        keys = generator.sample("abc", generator.randint(1, 3))
        inner = {key: made_up(generator.randrange(depth)) for key in keys}
        return inner if depth == 3 else generator.choice([inner, inner, [inner]])

    found = 0
    for _ in range(300):
        document, field = made_up(3), generator.choice(["b", "a.b"])
        holder = document.get("a") if "." in field else document
        if is_there := isinstance(holder, dict) and "b" in holder:
            holder["b"] = "mark"
        text = f'Say "so}}: {json.dumps(document, indent=generator.choice([None, 1]))}'.encode()
        place = place_of(field, text)
        assert (place and place.start) == (text.index(b"mark") if is_there else None)
        found += is_there
    assert found > 50


def test_whatever_is_read_is_the_models_own_probability(read):
    """With labels cut into whole words, on any path and under any K."""
    generator, settled = random.Random(1), 0
    for _ in range(150):
        made = (generator.choices(["aa", "bb", "cc"], k=generator.randint(1, 3)) for _ in range(5))
        labels = tuple(sorted({" ".join(own) for own in made} | {"dd", "ee"}))
        weights = np.array([generator.random() ** 3 for _ in labels])
        truth = weights / weights.sum()
        texts = ["|".join(words(json.dumps({"queue": label}))) for label in labels]
        replies, readout = (
            dict(zip(texts, truth, strict=True)),
            Readout(labels, reply_field="queue"),
        )
        reading = read(replies, generator.choice(texts), readout, generator.choice([2, 3, 20]))
        found = probabilities(reading.log_probs)
        known = np.isfinite(found)
        np.testing.assert_allclose(found[known], truth[known])
        assert (np.exp(reading.floor) >= truth * (1 - 1e-9)).all()
        settled += known.sum()
    assert settled > 400


def test_a_letter_in_two_tokens_is_read_from_its_bytes(rig):
    def respond(call):
        def entry(raw, chance):
            return {"token": "\\x", "bytes": list(raw), "logprob": math.log(chance)}

        first, second = "账".encode(), "费".encode()
        tops = [
            [entry(first[:1], 0.9), entry(b"A", 0.01)],
            [entry(first[1:], 0.7), entry(second[1:], 0.2)],
        ]
        reply = call.text("账")
        content = [top[0] | {"top_logprobs": top} for top in tops]
        reply.body["choices"][0]["logprobs"] = {"content": content}
        return reply

    rig.server.respond = respond
    (score,) = rig.run(jobs(1), Readout(("账", "费")), readout="path")
    np.testing.assert_allclose(probabilities(score.values["log_probs"]), [0.63, 0.18])


@both_sdks
def test_json_replies_through_the_sdks(rig):
    rig.server.respond = in_json(QUEUES)
    scores, shared = rig.run(jobs(12), IN_FIELD), 0
    for score in scores:
        found, truth = probabilities(score.values["log_probs"]), chances(score.prompt.user, QUEUES)
        expected = np.array(list(truth.values()))
        if np.isnan(found[1]):
            assert score.values["unsettled"] == pytest.approx([expected[1:3].sum()])
            expected[1:3], shared = NAN, shared + 1
        np.testing.assert_allclose(found, expected)
    assert 0 < shared < 12 and rig.info.details["readout"] == "path"
    rig.run(jobs(12), IN_FIELD)
    assert len(rig.calls) == 12


def test_options_of_several_words_are_read_along_the_path(rig):
    replies = {("New", " York"): 0.5, ("New", " Delhi"): 0.3, ("Rome",): 0.2}
    rig.server.respond = lambda call: listed_along(call, replies, ("New", " York"))
    work = [Job(Conversation([("user", "Where?")], options=["Rome", "New Delhi", "New York"]))]
    (score,) = rig.run(work, Readout(tuple("ABCD"), variants=False, options=True), readout="path")
    np.testing.assert_allclose(probabilities(score.values["log_probs"]), [0.2, 0.3, 0.5, NAN])


@pytest.mark.parametrize(
    ("text", "cut", "advice"),
    [('{"team": "Billing"}', False, "mend task.reply_field"), ('{"why": "a', True, "reply_tokens")],
)
def test_replies_without_the_field_stop_at_the_probe(rig, text, cut, advice):
    rig.server.respond = in_json(QUEUES)
    rig.run(jobs(1), IN_FIELD)

    def respond(call):
        reply = listed_along(call, {words(text): 1}, words(text))
        reply.body["choices"][0]["finish_reason"] = "length" if cut else "stop"
        return reply

    rig.server.respond = respond
    with pytest.raises(JaxfidError, match=advice):
        rig.run(jobs(30), Readout(QUEUES, reply_field="label"))
    assert len(rig.calls) == 1 + 3


def test_only_labels_of_several_words_change_the_request(rig):
    def limit(readout):
        rig.run([Job(Prompt(None, str(len(rig.calls))))], readout)
        return rig.calls[-1].body["max_tokens"]

    rig.server.respond, long = answer, ("yes", "no", "not sure")
    assert limit(LABELS) == limit(Readout(long, ("yes", "no", "not"))) == 1
    assert limit(Readout(long)) == 16
    # Version 1.0.0 paid for first tokens under these labels.
    Store(rig.store).scores(rig.scorer().asking, Readout(long)).folder.mkdir(parents=True)
    with pytest.raises(JaxfidError, match=r"api\.readout=first_token"):
        limit(Readout(long))
    assert len(rig.calls) == 3


def test_first_tokens_that_were_paid_for_are_read_once_the_readout_is_named(rig):
    readout = Readout(("yes", "no", "not sure"))
    rig.store_as_released(["Well?"], answer)
    Store(rig.store).scores(rig.scorer().asking, readout).folder.mkdir(parents=True)
    (score,) = rig.run([Job(Prompt(None, "Well?"))], readout, readout="first_token")
    assert score.status == "ok" and not rig.calls


TEN = [str(score) for score in range(1, 11)]


def judge(call):
    """It writes digit by digit. A good essay gets 10 nine times in ten."""
    chances = {("1", "0"): 0.9, ("9",): 0.06, ("8",): 0.04}
    if "good" not in call.user:
        chances = {("4",): 0.5, ("5",): 0.5} if "fair" in call.user else {("7",): 0.6, ("1",): 0.4}
    limit = call.body.get("max_completion_tokens") or call.body.get("max_tokens") or 99
    return listed_along(call, chances, next(iter(chances))[:limit])


def expected_scores(rig, labels=TEN, **api):
    options = rig.options(**api) | {"labels": labels, "readout": "expected", "unit": "none"}
    return jaxfid.score(rig.id, ["good", "fair", "odd"], **options).prompts["expected"]


@both_sdks
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_label_that_begins_another_is_read_to_its_end(rig):
    rig.server.respond = judge
    np.testing.assert_allclose(expected_scores(rig), [9.86, 4.5, NAN])
    np.testing.assert_allclose(expected_scores(rig, ["4", "5", "8", "9", "10"])[:2], [9.86, 4.5])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_token_is_never_misread_and_serves_later_where_it_settles_the_labels(rig):
    rig.server.respond = judge
    np.testing.assert_allclose(expected_scores(rig, readout="first_token"), [NAN, 4.5, NAN])
    work = [Job(Prompt(None, text)) for text in ("good", "fair", "odd")]
    assert rig.scorer().quote(work, Readout(tuple(TEN))).calls == 2
    for _ in range(2):
        np.testing.assert_allclose(expected_scores(rig), [9.86, 4.5, NAN])
        assert sorted(call.user for call in rig.calls[3:]) == ["good", "odd"]


def test_an_option_is_missing_if_it_may_be_the_start_of_another(rig):
    rig.server.respond = lambda call: call.listing([("1", -0.2), ("2", -2.0)])
    work = [Job(Conversation([("user", "How many?")], options=["1", "2", "12"]))]
    (score,) = rig.run(work, Readout(tuple("ABC"), variants=False, options=True))
    np.testing.assert_allclose(label_totals(score.values["log_probs"]), [NAN, -2, NAN])
