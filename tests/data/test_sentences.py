"""The standard rules split as a reader would, and say when they cannot."""

import random
import textwrap

import pytest
import sentencex

from jaxfid.config.settings import AblationSettings, TaskSettings
from jaxfid.core import digest
from jaxfid.core.errors import JaxfidError
from jaxfid.data import segments
from jaxfid.data.plan import make_plan
from jaxfid.data.segments import segmenter_for, sentences
from jaxfid.data.tasks import load_task


def pieces(text, split=sentences):
    return [text[start:end] for start, end in split(text)]


def plan_of(*texts, template="{text}", segmenter=None, **ablation):
    task = load_task(TaskSettings(template=template, labels=["a", "b"]), texts)
    return make_plan(task, AblationSettings(**ablation), segmenter)


#: ¦ marks each cut.
SPLIT = {
    "bullets": "To do:\n¦- Buy rice\n¦- Fix the gate\n¦Is it much?",
    "bullets with stops": "* Buy rice.\n¦* Fix the gate. ¦Paint it.\n¦Is it much?",
    "nested bullets": "- Tools\n¦  - saw\n¦  - drill\n¦- Paint",
    "hanging item": "1. Take the bus to\n   Leeds\n¦2. Walk",
    "bare list": "Shopping:\nrice\n¦green tea\n¦soap\n¦Is it food?",
    "long bare list": "Heating fails on most cold mornings\n¦Windows rattle in even a light wind\n"
    "¦Neighbours are quiet and very kind",
    "options": "Which is a metal?\n¦A. oak\n¦B. tin\n¦C. silk\n¦D. clay\n¦Give one letter.",
    "bracketed options": "Pick one\n¦(a) red\n¦(b) blue",
    "roman numerals": "i. wash\n¦ii. dry\n¦iii. fold",
    "options in a line": "Which is a metal? ¦A. oak ¦B. tin ¦C. silk",
    "numbers in a line": "1. Open the lid. ¦2. Pour.",
    "fields": "Option 1: cup\n¦Option 2: plate",
    "table": "| part | note |\n¦|---|---|\n¦| lid | Bent. Usable. |\n¦Is it whole?",
    "tabs": "part\tnote\n¦lid\tbent\n¦base\tfine",
    "commas": "part,condition on arrival,price\n¦upper lid,bent at one corner,12",
    "chat": "Caller: my fan hums\n¦Dr. Lee: how loud\n¦Caller: very. ¦Help\n¦Is it urgent?",
    "lower-case chat": "user: my fan hums all through the night\n¦assistant: try to oil it a bit",
    "timed chat": "[09:14] Ann: are you there at the office\n¦[09:15] Bo: not yet but soon enough",
    "chinese chat": "甲：你好\n¦乙：再见",
    "label below": "Review: the fan hums all through the night\n¦Overall sentiment:",
    "heading": "# Faults\n¦the fan hums",
    "windows": "- rice\r\n¦- tea\r\n¦Is it food?",
    "quoted": 'Note: "The bus was late. ¦It was full. ¦I walked."\n¦Is it fair?',
    "curly": "“It broke. ¦Avoid it.” ¦“It works. ¦Buy it.”",
    "single": "Note: 'It broke. ¦It's junk.' ¦Is it fair?",
    "german": "„Es regnet. ¦Wir bleiben.“ ¦Dann ging er.",
    "french": "« Il pleut. ¦Nous restons. » ¦« Bien. »",
    "japanese": "「雨だ。¦帰ろう。」¦「はい。」",
    "inches": 'The pipe is 6" long. ¦It leaks. ¦The last was 8" long.',
    "smileys": "Late again :( ¦The food was cold. ¦They paid me back :) ¦Is it fair?",
    "brackets": "It came. ¦(The box was torn. ¦Nothing was lost.) ¦[We kept it. ¦It works.]",
    "comparisons": "We need x < 3. ¦That holds. ¦Also y > 2.",
    "stop after a bracket": "It weighs a pound (454 g). ¦Buy it.",
    "speech": '"Why now?" she asked. ¦"Help!" (1965) was on.',
    "speech with a stop": 'He said "I am done. ¦Really." and left.',
    "brackets in lower case": "Note: (damp room. ¦rude staff. ¦never again)",
    "title": 'We saw "Mamma Mia! Here We Go Again" twice.',
    "aside": "The town (Russian: Omsk, translit. Omsk) is large.",
    "abbreviations": 'He said "Dr. Ruiz of the U.S. Navy paid 3.5 m, e.g. for fuel." ¦Fine.',
    "label above": "Context:\nThe lake is deep. ¦It is cold.",
    "label above a title": "Context:\nStar Trek: Voyager is a series. ¦It ran for years.",
    "label above initials": "Context:\nA. A. Milne wrote it. ¦He was English.",
    "wrapped at a name": "After a long wait we took the slow train to\nParis and slept.",
    "wrapped at a year": "The old bridge over the river was closed in\n1990. ¦It stands.",
}


MARKED_UP = {
    "numbers that open items": "[1] Tea is hot. ¦[2] Ice is cold.",
    "items after a label": "Sources: [1] Tea is hot. ¦[2] Ice is cold.",
    "items on lines": "Read on.\n¦[1] Tea is hot.\n¦[2] Ice is cold.",
    "a citation within": "Lee et al. [3] showed it. ¦It holds [4][5]. ¦Good.",
    "a stop twice": "Tea is hot. [1]. ¦Go.",
    "after a quotation": 'He said "Go." [1] ¦We went.',
    "bold sentences": "**Stop. Look.** ¦Then go. ¦**Now.** [1] ¦Good.",
    "chinese bold": "**很慢。**¦要等十天。[1]¦好。",
    "a link's text": "See [Part 1. Tea](https://x.example/a?B=c). ¦Then ask.",
    "inline code": "Run `a ? B : c. D`. ¦Then wait.",
    "records": '[{"a": "Hot. Black."}, ¦{"a": "Cold!"}]',
    "indented records": 'Hits:\n[\n {\n  "a": "Hot."\n },\n ¦{\n  "a": "No."\n }\n]\n¦Pick one.',
    "an object": '{"why": "It is hot.", ¦"label": "tea"}',
    "an object within": 'Reply as {"why": "Hot. Black.", "n": 1} and no more, please. ¦Go on.',
    "a long string": '{"a": "' + "It is very hot today. ¦" * 10 + 'Drink."}',
    "code": "let n = a ? B : c;\n¦if (!n) {\n¦  stop(x?.Y);\n}\n¦Is it right?",
    "python": "def f(x):\n¦    if x:\n¦        print('No. Go')\n¦    return x",
    "fenced code": "```sql\n¦select a.B\n¦from a\n¦```",
    "fenced prose": "```\n¦It is hot. ¦It is black.\n¦```",
}


@pytest.mark.parametrize("name", SPLIT | MARKED_UP)
def test_text_splits_as_a_reader_would(name):
    expected = (SPLIT | MARKED_UP)[name].split("¦")
    assert pieces("".join(expected)) == expected


PROSE = [
    "The ferry to Oslo left before dawn, and nobody on the quay waved.",
    "Dr. Ruiz had one aim: to reach the island in 1990 with all her notes.",
    "We met Anna and Peter near the U.S. embassy on a wet Monday in March.",
    "Was the crossing worth the 3.5 hours that it took?",
    "It was calm.",
]


@pytest.mark.parametrize("seed", range(40))
def test_wrapping_and_enclosing_move_no_cut(seed):
    rng = random.Random(seed)
    chosen = rng.choices(PROSE, k=rng.randint(3, 8))
    opener, closer = rng.choice(["  ", '""', "“”", "()", "[]", "''", "«»"])
    text = textwrap.fill(f"{opener}{' '.join(chosen)}{closer}".strip(), rng.randint(30, 100))
    assert [" ".join(one.strip(f"{opener}{closer} \n").split()) for one in pieces(text)] == chosen


@pytest.mark.parametrize("seed", range(40))
def test_every_item_stands_alone(seed):
    rng = random.Random(seed)
    form = rng.choice(["- {t}", "• {t}", "{n}. {t}", "{n}) {t}", "{a}. {t}", "{a}: {t}", "| {t} |"])
    texts = rng.choices([*PROSE, "rice", "green tea", "Paris", "42"], k=rng.randint(2, 6))
    items = [form.format(t=text, n=n + 1, a="ABCDEF"[n]) for n, text in enumerate(texts)]
    lines = ["Read these.", *items, "Which fits?"]
    assert [one.strip() for one in pieces("\n".join(lines))] == lines


CITATIONS = ["[1]", "[2][3]", "[1, 4]", "[^2]", "[kb-033]", "[Source 2]", "【4:0†notes】", "²"]
CITATIONS += ["(Lee et al., 2020)", "[1](https://x.example/a.B)", "([x](https://x.example))"]


@pytest.mark.parametrize("seed", range(60))
def test_citations_and_emphasis_stay_with_their_sentence(seed):
    rng = random.Random(seed)
    forms = ["{}", "**{}**", "*{}*", "_{}_", "<b>{}</b>"]
    expected = [
        rng.choice(forms).format(text) + rng.choice(["", " "]) + rng.choice(CITATIONS)
        for text in rng.choices([*PROSE, "It ends in May."], k=rng.randint(2, 5))
    ]
    assert [piece.strip() for piece in pieces(" ".join(expected))] == expected


def test_the_rules_of_version_one_one_keep_its_spans():
    """The digest was made by version 1.1.0."""
    split = segmenter_for(AblationSettings(rules="v1.1"))
    spans = [split(text.replace("¦", "")) for text in (SPLIT | MARKED_UP).values()]
    assert digest(spans) == "92e6a89fd0bb5e11908cbb4686d98913"


def test_the_library_never_reads_a_long_text_at_once(monkeypatch):
    """It takes quadratic time."""
    read, find = [], sentencex.get_sentence_boundaries
    monkeypatch.setattr(
        sentencex, "get_sentence_boundaries", lambda *a: read.append(len(a[1])) or find(*a)
    )
    text = '"It rains. We stay." ' * 3000
    assert len(sentences(text)) == 6000
    assert max(read) <= 5000 and sum(read) < 2 * len(text)


def test_the_legacy_rules_keep_the_first_versions_spans_and_sample():
    """The expected values were made by version 1.0.0."""
    texts = ["Pick:\nA. oak\nB. tin\nWell?", '"It broke. Avoid it." Fair?\n\n\n  No. Yes.']
    split = segmenter_for(AblationSettings(rules="legacy"))
    assert [split(text) for text in texts] == [[(0, 25)], [(0, 22), (22, 27), (29, 36), (36, 40)]]
    plan = plan_of(*texts, rules="legacy", unit="word", sample=4)
    assert plan.segments[["row", "start", "end"]].to_numpy().tolist() == [
        [0, 6, 8],
        [0, 15, 19],
        [1, 10, 16],
        [1, 21, 27],
    ]


CHINESE, THAI = "这家店的服务很差。我不会再来了。", "อาหารอร่อยมาก พนักงานสุภาพ ราคาไม่แพงเลย"
RAMBLING = "so then we went on and " * 8


@pytest.mark.parametrize(
    ("text", "unit", "advice"),
    [
        (CHINESE, "word", "use ablation.unit=sentence, or pass a segmenter="),
        (CHINESE[:8], "word", "pass a segmenter="),
        (THAI, "sentence", "use ablation.unit=word"),
        (RAMBLING, "sentence", "punctuate it, use ablation.unit=word"),
    ],
)
def test_a_segment_that_is_most_of_a_prompt_is_noted(text, unit, advice):
    template = "Read the review below with care. Say whether it is fair.\n\n{text}"
    (note,) = plan_of("Good. Fine.", text, template=template, unit=unit).task.notes
    assert note.code == "coarse_segments" and "(1)" in note
    assert advice in note and f"unit={unit}" not in note


@pytest.mark.parametrize(
    ("text", "unit"),
    [(PROSE[0], "sentence"), ("Good", "word"), (CHINESE, "sentence"), (RAMBLING, "word")],
)
def test_a_short_or_well_split_prompt_gets_no_note(text, unit):
    assert plan_of(text, unit=unit).task.notes == ()


def test_a_plan_of_a_planned_task_does_not_repeat_the_note():
    plan = plan_of(THAI)
    assert len(make_plan(plan.task, plan.ablation).task.notes) == 1


@pytest.mark.parametrize(
    ("unit", "advice"), [("word", "use ablation.unit=sentence"), ("sentence", "make it several")]
)
def test_the_limit_gives_advice_that_fits_the_unit(monkeypatch, unit, advice):
    monkeypatch.setattr(segments, "MAX_SEGMENTS", 2)
    with pytest.raises(JaxfidError, match=f"Shorten it, or {advice}"):
        plan_of("One. Two. Three.", unit=unit)
