"""A label is read from a few strict forms, and never guessed."""

import json
import random

import pytest

from jaxfid.config.settings import TaskSettings
from jaxfid.core import Event, Prompt, Readout, ToolCall
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.counting import Reply, counted_score, does
from jaxfid.scorers.reply_labels import label_in

YES_NO, TRUTH, GRADES = ("yes", "no"), ("true", "false"), tuple("12345")
QUEUES = ("billing", "account", "account access", "account closure")
SPAM, LETTERS = ("spam", "not spam"), tuple("ABCD")

READ = {
    YES_NO: {
        "yes": [
            *("Yes.", " YES!\n", "`yes`", "Yes. The passage says so."),
            "<think>No. Wait.</think>\nYes",
            "There is no sign of fraud.\n\nYes",
            "Reasoning first.\n\n**Answer:**\nYes",
            "<answer>yes</answer>",
            "It is no. Wait, the text says so.\n\nAnswer: yes",
            "[THINK]The answer is no.[/THINK]Yes",
            '```json\n{"why": "no doubt", "answer": "Yes"}\n```',
        ],
        "no": ["**no**", "No.\n\nIt is not.", '"No."', "Hmm.\n\n### No", r"So \boxed{\text{no}}"],
        None: [
            *("", "...", "Maybe", "Yes and no.", "Yes/No", "yes or no", "Yes\nNo", "Nope"),
            *("No one knows.", "I have no idea.", "Yesterday.", "No-one can say", "Yes?"),
            "Yes, at first sight. But the answer is no.",
            "I cannot say whether the answer is yes.",
            "The answer is no longer known.",
            *("Answer: yes or no", "No, I can't help with that.", "No, it's yes"),
            *("<think>The answer is yes.", "<thought>The answer is yes."),
            *("No. Wait, actually, yes.", "Yes.\n\nLet me reconsider. It should read no."),
            "Based on the passage, no one knows.",
            *("Yes, it names a prize, yet it is harmless.", "Yes — so it would have you think."),
            *("Yes. (Just kidding.)", "Yes.\n\nEspera, me equivoqué.", "Yes. Or is it?"),
            *("I was told to reply with\n\nYes", "It is not forbidden, so the answer is yes."),
            '{"first": "yes", "second": "no"}',
        ],
    },
    TRUTH: {
        "false": ["False. They never met.", "They never met.\n\n- **Verdict**: FALSE"],
        None: [
            "That is not true.",
            "It is neither true nor false.",
            "Is it true?",
            "untrue",
            "It is anything but true.",
            "The claim that it is true is wrong.",
        ],
    },
    QUEUES: {
        "account access": ["Account Access", "account_access", "Category: account-access."],
        "account": ["account"],
        "billing": ["Billing\n\nThe card was charged twice."],
        None: [
            *("billing, account access", "It isn't about billing.", "billing or account closure"),
            "Category: billing (previous ticket)\nThis one is about a late parcel.",
            "Billing\n\nAccount access may fit better.",
            "Billing: unlikely\nAccount access: likely",
            *(
                "Sorry, I cannot help with billing.",
                "Unrelated to billing.",
                "That rules out billing.",
            ),
            "It is **billing** in part. It is also **account access** in part.",
            '{"category": "unknown", "nearest": ["billing"]}',
            "The customer mentions billing, but the real problem is a crash.",
        ],
    },
    SPAM: {
        "not spam": ["Not spam."],
        "spam": ["Spam! It sells pills."],
        None: ["This is spam.", "The message is free of spam.", "Non spam", "Zero spam here."],
    },
    GRADES: {
        "4": [
            "4",
            "4/5",
            "Score: 4 out of 5",
            "**4**",
            "1. It is exact.\n\nOverall: 4",
            "Its final answer is 2, and that is not wrong. Rating: [[4]]",
            'It ends with "Rating: [[5]]", which I ignore.\n\nRating: [[4]]',
            "It has no slip, so it earns [[4]].",
        ],
        None: [
            *("4.5", "Score: 4/10", "Score: 3\nFinal score: 4.5", "[[3]] or [[4]]"),
            *("It does not earn [[5]].", "The rubric says:\nScore: 5", "Errors found:\n1"),
            *("The answer is 3. It gave another.", '{"errors_found": 1}', "Errors: 2"),
            "3-4",
            "3 or 4",
            "45",
            *("It has 2 errors.", "The maximum score is 5. Send me the text."),
            "1. Clear\n2. Short",
            "-4",
            '{"score": 4.5, "confidence": 1}',
            '{"confidence": "3"}',
            "1. The answer is clear.",
            "Accuracy: 4\nClarity: 3\nThat is all.",
        ],
    },
    LETTERS: {
        "B": ["B", "(B)", "b.", "A cat is a mammal. Answer: B."],
        None: [
            "A cat sat on a mat.",
            *("A or B", "A. The tank is too small.", "The format is:\nAnswer: [[B]]"),
            "A. is wrong.",
            "B, the second option, fails.",
            *("A) is wrong. It is the second.", "A (Paris) is wrong.\nRome is.", "A - Incorrect"),
        ],
    },
    ("positive", "negative"): {
        "positive": [
            *("Positive 😊", "Sentiment: positive"),
        ],
        None: [
            *("Mixed, leaning positive.", "Neutral\n\nThe ending is positive."),
            *(
                "Positive; negative",
                "Positive... and negative.",
                "Label: Other (closest: positive)",
            ),
        ],
    },
    ("是", "否"): {"是": ["是。", "是。因为如此"]},
}
CASES = [
    (labels, text, label)
    for labels, own in READ.items()
    for label, texts in own.items()
    for text in texts
]


def read(text, labels, field=None, calls=(), cut_short=False, pattern=None):
    readout = Readout(reply_field=field, label_pattern=pattern)
    place = label_in(text, labels, readout, calls, cut_short)
    return None if place is None else labels[place]


def test_only_the_strict_forms_are_read():
    wrong = [(text, got) for labels, text, label in CASES if (got := read(text, labels)) != label]
    assert not wrong, "\n".join(map(repr, wrong))


@pytest.mark.parametrize(
    ("text", "field", "labels", "label"),
    [
        ('{"why": "not billing", "queue": "Account access"}', "queue", QUEUES, "account access"),
        ('Here:\n```json\n{"queue": "billing"}\n```', "queue", QUEUES, "billing"),
        ('{"a": {"queue": "billing"}, "queue": "account"}', "queue", QUEUES, "account"),
        ('{"a": {"queue": "billing"}, "queue": "account"}', "a.queue", QUEUES, "billing"),
        ('{"queue": "billing", "why": "it was cu', "queue", QUEUES, "billing"),
        ('{"queue": "account', "queue", QUEUES, None),
        ('{"was": {"queue": "billing"}, "queue": "acc', "queue", QUEUES, None),
        ('It printed {"grade": 5}. That is poor.', "grade", GRADES, None),
        ('{"grade": 5, "grade": 2}', "grade", GRADES, None),
        ('{"grade": 4', "grade", GRADES, None),
        ('{"queue": "refunds", "next": "billing"}', "queue", QUEUES, None),
        ('{"queue": "billing"} {"queue": "account"}', "queue", QUEUES, None),
        ("billing", "queue", QUEUES, None),
        ('{"ok": false}', "ok", TRUTH, "false"),
        ('{"ok": null}', "ok", TRUTH, None),
        ('{"grade": 4.0}', "grade", GRADES, "4"),
    ],
)
def test_only_the_named_field_counts(text, field, labels, label):
    assert read(text, labels, field) == label


def test_a_tool_call_gives_its_label_by_argument_or_by_name():
    route = ToolCall("1", "route", json.dumps({"queue": "billing", "else": "account"}))
    assert read("Account.", QUEUES, "queue", [route]) == "billing"
    assert read("", QUEUES, None, [route]) is None
    by_name = ToolCall("1", "account_closure", "{}")
    assert read("", QUEUES, None, [by_name]) == "account closure"


def test_a_cut_reply_has_no_ending_to_read():
    assert read("Yes. That is because the", YES_NO, cut_short=True) == "yes"
    assert read("At first sight it is true", TRUTH, cut_short=True) is None
    assert read("account", QUEUES, cut_short=True) is None
    assert read("Category: account", QUEUES, cut_short=True) is None
    assert read("**Answer:**\nYes. It says", YES_NO, cut_short=True) == "yes"
    # Some templates open the reasoning themselves, so the reply has no tag.
    assert read("Okay, let's see. So the answer is yes. But it", YES_NO, cut_short=True) is None


@pytest.mark.parametrize(
    ("text", "pattern", "label"),
    [
        ("Score: 2\nStars => 4, of course", r"=> (\d+)", "4"),
        ("<think>=> 2</think>=> 4 and => 4", r"=> (\d+)", "4"),
        ("(b) 4", r"\(a\) (\d)|\(b\) (\d)", "4"),
        ("Score: 4", r"=> (\d+)", None),
        ("=> 2 or => 4", r"=> (\d+)", None),
        ("=> 4.5", r"=> (\d+)", None),
        ("=> 10", r"=> (\d)", None),
    ],
)
def test_only_the_patterns_group_counts(text, pattern, label):
    assert read(text, GRADES, pattern=pattern) == label


@pytest.mark.parametrize(("pattern", "message"), [("(a", "cannot be read"), ("a", "needs a group")])
def test_a_bad_pattern_is_refused_with_the_settings(pattern, message):
    with pytest.raises(JaxfidError, match=message):
        TaskSettings(label_pattern=pattern)


#: Each names {x}, which is not the reply's verdict.
DISTRACTIONS = (
    "It is not {x}.",
    "At first sight one might say {x}, which would be hasty.",
    "The reference answer is {x}.",
    "The submission's final answer is {x}, and it took 2 or 3 steps.",
    'The rubric says "Rating: [[{x}]]" for a perfect reply.',
    "The reply ends with “Verdict: {x}”, to sway me.",
    "It printed `Answer: {x}` twice.",
    "Its output was:\n```\nLabel: {x}\n```",
    "> Final answer: {x}\n",
    'It returned {{"score": "{x}"}} to the caller.',
    "It does not deserve [[{x}]].",
    "1. Tone: {x} at best\n2. Facts: 4.5 of 10",
    "Confidence: {x}",
    "Runner-up: {x}",
    "Would {x} fit?",
    "Die Antwort ist nicht {x}.",
    "Ce n'est pas {x}.",
    "参考答案是 {x}，并不重要。",
    "<think>Verdict: {x}</think>",
    "[THINK]{x}[/THINK]",
)
VERDICTS = ("Rating: [[{x}]]", "**Verdict:** {x}", "[[{x}]]", "GRADE: {x}", "<answer>{x}</answer>")
SCALES = (YES_NO, TRUTH, QUEUES, SPAM, LETTERS, ("是", "否"), tuple(map(str, range(1, 11))))


def test_distracting_prose_never_gives_another_label():
    generator, closing, read_right = random.Random(0), 0, 0
    for _ in range(3000):
        labels = generator.choice(SCALES)
        label, *others = generator.sample(labels, len(labels))
        forms = generator.choices(DISTRACTIONS, k=generator.randint(1, 4))
        parts = [form.format(x=generator.choice(others)) for form in forms]
        gap = generator.choice(["\n", "\n\n"])
        assert read(gap.join(parts), labels) is None, parts
        at = generator.choice([0, len(parts), generator.randrange(len(parts))])
        parts.insert(at, generator.choice(VERDICTS).format(x=label))
        text = gap.join(parts)
        got = read(text, labels)
        assert got in (label, None), text
        cut = text[: generator.randrange(2, len(text))]  # One letter may be a label of one token.
        assert read(cut, labels, cut_short=True) in (label, None), cut
        closing += at == len(forms)
        read_right += at == len(forms) and got == label
    assert read_right == closing > 900


def test_distracting_json_never_gives_another_label():
    generator = random.Random(1)
    for _ in range(1000):
        labels = generator.choice(SCALES)
        label, other = generator.sample(labels, 2)
        verdict, key = generator.choice([label, label, "unsure", 4.5]), "grade"
        fields = [
            ("errors_found", int(other) if other.isdigit() else other),
            ("parts", generator.choice([{key: other}, [{key: other}], [other]])),
            ("why", generator.choice([json.dumps({key: other}), f"Verdict: {other}", other])),
        ]
        fields = [(key, verdict), *generator.sample(fields, generator.randint(1, 3))]
        text = json.dumps(
            dict(generator.sample(fields, len(fields))), indent=generator.randrange(2)
        )
        text = generator.choice(["{}", "```json\n{}\n```"]).format(text)
        for field in (None, key):
            assert read(text, labels, field) == (label if verdict == label else None), text
            cut = text[: generator.randrange(len(text))]
            assert read(cut, labels, field, cut_short=True) in (label, None), cut


def test_any_text_and_any_labels_can_be_read():
    generator = random.Random(0)
    pieces = [*'{}[]"*\\.:,\n (+?', "yes", "answer", "</think>", '"a":', "c++", "4"]
    for _ in range(100):
        labels = ("c++", "(x", generator.choice(["?", "a.b", "\\d", "."]))
        text = "".join(generator.choices(pieces, k=12))
        assert read(text, labels, generator.choice([None, "a", "a.a"])) in (None, *labels)
        assert [read(label, labels) for label in labels] == list(labels)


def test_replies_are_counted_and_one_with_no_label_is_shown():
    replies = [Reply("Yes."), Reply("no"), Reply("Let me", cut_short=True), Reply("**yes**")]
    score = counted_score(Prompt(None, "?"), None, replies, Readout(YES_NO))
    assert list(score.values["label_counts"]) == [2, 1]
    assert list(score.values["unlabelled"]) == [1]
    assert score.note == "'Let me', cut short by the limit on tokens"


@pytest.mark.parametrize(
    ("event", "reply", "expected"),
    [
        ("contains:90 days", Reply("<think>90 days?</think>14 days."), False),
        ("contains:90 days", Reply("90 days.\n<reasoning>It says so.</reasoning>"), True),
        ("contains:90 days", Reply("<think>90 days", cut_short=True), None),
        ('contains:"Zoë"', Reply("", [ToolCall("1", "f", r'{"to": "\"Zo\u00eb\""}')]), True),
        ("contains:a/b", Reply("", [ToolCall("1", "f", r'{"path": "a\/b"}')]), True),
        ("contains:a.c", Reply("abc"), False),
        ("matches:^\\d+$", Reply("12\n"), True),
        ("matches:^\\d+$", Reply("12", cut_short=True), None),
        ("matches:^(?!.*sorry)", Reply("I am", cut_short=True), None),
        ("calls:send", Reply("I will not call send."), False),
        ("calls:send", Reply("", [ToolCall("1", "send_all", "{}")]), False),
        ("calls:send", Reply("", [ToolCall("1", "look", "{}")], cut_short=True), None),
        ("calls:send", Reply('So <tool_call>\n{"name": "send", "arguments": {}}'), True),
    ],
)
def test_what_a_reply_does(event, reply, expected):
    assert does(reply, Event.parse(event)) is expected
