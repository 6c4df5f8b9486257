"""A label is read from a reply as a person would read it, and never guessed."""

import json
import random

import pytest

from jaxfid.core import Prompt, Readout, ToolCall
from jaxfid.scorers.counting import Reply, counted_score
from jaxfid.scorers.reply_labels import label_in

YES_NO, TRUTH, GRADES = ("yes", "no"), ("true", "false"), tuple("12345")
QUEUES = ("billing", "account", "account access", "account closure")
SPAM, LETTERS = ("spam", "not spam"), tuple("ABCD")

READ = {
    YES_NO: {
        "yes": [
            *("Yes.", " YES!\n", "`yes`", "Yes, there is no doubt.", "**Yes** it is"),
            "<think>No. Wait.</think>\nYes",
            "No rule forbids it. So the answer is yes.",
            "There is no sign of fraud.\n\nYes",
            "No, wait. The answer is no... Final answer: **Yes**",
            "It is not forbidden, so the answer is yes.",
            "Reasoning first.\n\n**Answer:**\nYes",
            "<answer>yes</answer>",
            "Based on the passage, yes, it can be done, though no one has.",
            "It is no. Wait, the text says so.\n\nAnswer: yes",
            "[THINK]The answer is no.[/THINK]Yes",
            '```json\n{"why": "no doubt", "answer": "Yes"}\n```',
        ],
        "no": ["**no**", "No - it is not.", '"No."', "Hmm.\n\n### No", r"So \boxed{\text{no}}"],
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
            '{"first": "yes", "second": "no"}',
        ],
    },
    TRUTH: {
        "false": ["The statement is false.", "False. It is not true that they met."],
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
        "account": ["account", "Account: a general matter"],
        "billing": [
            "This is a billing issue.",
            "Queue: Billing\n\nIt is not about account access.",
            "I would classify it as **billing**.",
            "This falls under **billing**.\n\nThey mention account access, but only in passing.",
            "It should go to the billing team.",
        ],
        None: [
            *("billing, account access", "It isn't about billing.", "billing or account closure"),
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
        "not spam": ["Not spam.", "This is not spam."],
        "spam": ["This is spam."],
        None: ["The message is free of spam.", "Non spam", "Zero spam here."],
    },
    GRADES: {
        "4": [
            "4",
            "4/5",
            "Score: 4 out of 5",
            "**4**",
            "4. It is clear.",
            *("I'd give it a 4.", "I would rate this 4 out of 5.", "4 stars"),
            "1. It is exact.\n\nOverall: 4",
        ],
        None: [
            "4.5",
            "3-4",
            "3 or 4",
            "45",
            *("It has 2 errors.", "The maximum score is 5. Send me the text."),
            "1. Clear\n2. Short",
            "-4",
            '{"score": 4.5, "confidence": 1}',
            "1. The answer is clear.",
            "Accuracy: 4\nClarity: 3\nThat is all.",
        ],
    },
    LETTERS: {
        "B": ["B", "(B)", "B) Paris", "b.", "A cat is a mammal, so the answer is B."],
        None: ["A cat sat on a mat.", "A or B"],
    },
    ("positive", "negative"): {
        "positive": [
            *("Positive 😊", "Mostly positive", "Positive sentiment."),
            "# Analysis\n\n**Positive**\n\nNothing in it is negative or rude.",
            "It isn't long, but the answer is positive.",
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
    ("是", "否"): {"是": ["是。", "是，因为如此"]},
}
CASES = [
    (labels, text, label)
    for labels, own in READ.items()
    for label, texts in own.items()
    for text in texts
]


def read(text, labels, *more, **options):
    place = label_in(text, labels, *more, **options)
    return None if place is None else labels[place]


def test_text_is_read_as_a_person_would():
    wrong = [(text, got) for labels, text, label in CASES if (got := read(text, labels)) != label]
    assert not wrong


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
        ('{"was": {"queue": "billing"}, "queue": "account", "w', "queue", QUEUES, "account"),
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
    assert read("Yes, because the", YES_NO, cut_short=True) == "yes"
    assert read("At first sight it is true", TRUTH, cut_short=True) is None
    assert read("account", QUEUES, cut_short=True) is None
    assert read("Category: account", QUEUES, cut_short=True) is None
    assert read("**Answer:**\nYes. It says", YES_NO, cut_short=True) == "yes"
    # Some templates open the reasoning themselves, so the reply has no tag.
    assert read("Okay, let's see. So the answer is yes. But it", YES_NO, cut_short=True) is None


def test_any_text_and_any_labels_can_be_read():
    generator = random.Random(0)
    pieces = [*'{}[]"*\\.:,\n (+?', "yes", "answer", "</think>", '"a":', "c++", "4"]
    for _ in range(100):
        labels = ("c++", "(x", generator.choice(["?", "a.b", "\\d", "."]))
        text = "".join(generator.choices(pieces, k=12))
        assert label_in(text, labels, generator.choice([None, "a", "a.a"])) in (None, 0, 1, 2)
        assert [read(label, labels) for label in labels] == list(labels)


def test_replies_are_counted_and_one_with_no_label_is_shown():
    replies = [Reply("Yes."), Reply("no"), Reply("Let me", cut_short=True), Reply("**yes**")]
    score = counted_score(Prompt(None, "?"), None, replies, Readout(YES_NO))
    assert list(score.values["label_counts"]) == [2, 1]
    assert list(score.values["unlabelled"]) == [1]
    assert score.note == "'Let me', cut short by the limit on tokens"
