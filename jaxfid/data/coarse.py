"""Notes on prompts that are mostly one segment, whose attributions cannot tell parts apart."""

import re
from collections.abc import Iterable

from jaxfid.core import Conversation, Segment
from jaxfid.core.errors import counted, listed
from jaxfid.data.segments import Line
from jaxfid.data.tasks import Task
from jaxfid.data.templates import Fields

#: Thai, Lao, Burmese and Khmer put spaces between sentences and clauses, but none between words.
_SOUTHEAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_UNSPACED = re.compile(f"[{_SOUTHEAST_ASIAN}\u0f00-\u0fff\u3040-\u30ff\u3400-\u9fff]")
_CLAUSES = re.compile(rf"[{_SOUTHEAST_ASIAN}]{{6}}\s[{_SOUTHEAST_ASIAN}]{{6}}")
_OWN_SEGMENTER = "pass a segmenter= for the language in Python"
#: Lengths from which a segment is more than one ordinary word, or one ordinary sentence.
_UNSPACED_WORD, _WORD = 6, 60
_UNPUNCTUATED_SENTENCE, _SENTENCE = 150, 500


def coarse_notes(task: Task, lines: Iterable[Line], unit: str | None) -> list[str]:
    """`unit` is None under the caller's own segmenter."""
    rows: dict[str, dict[str, None]] = {}
    for line in lines if unit in (None, "sentence", "word") else ():
        row, segment = line.row, line.segment
        message = task.prompts[row].turns[segment.turn].text
        advice = _advice(message[segment.start : segment.end].strip(), unit)
        if advice and _is_most(segment, task.prompts[row], task.fields.get(row, {})):
            rows.setdefault(advice, {})[task.row_name(row)] = None
    return [
        f"One segment is most of the prompt's text in {counted(len(own), 'row')} of "
        f"{len(task.prompts):,} ({listed(list(own))}), so attributions say little there. {advice}"
        for advice, own in rows.items()
    ]


def _is_most(segment: Segment, prompt: Conversation, fields: Fields) -> bool:
    """Of the text, or of what the row filled in: a long template must not hide it."""
    length = len(prompt.messages[segment.turn].text) if prompt.is_prompt else prompt.length
    filled = sum(span.end - span.start for spans in fields.values() for span in spans)
    covered = sum(span.overlap(segment.start, segment.end) for span in fields.get(segment.turn, ()))
    return 2 * (segment.end - segment.start) > length or 2 * covered > filled


def _advice(text: str, unit: str | None) -> str | None:
    """None for a segment that is what its unit promises."""
    if unit is None:
        return "Have the segmenter cut it finer." if len(text) >= _SENTENCE else None
    unspaced = len(_UNSPACED.findall(text))
    if unit == "word":
        if unspaced < _UNSPACED_WORD and len(text) < _WORD:
            return None
        advice = "Words are cut at spaces, and this text has few: "
        if re.search(r"[。！？]\w", text):
            return f"{advice}use ablation.unit=sentence, or {_OWN_SEGMENTER}."
        return f"{advice}put spaces between its words, or {_OWN_SEGMENTER}."
    ends_in_stop = re.search(r"[.!?。！？।؟]\W{0,3}$", text[-4:])
    if _CLAUSES.search(text) and not re.search(r"[။។]", text):
        return f"This script marks no sentence ends: use ablation.unit=word, or {_OWN_SEGMENTER}."
    # A character of an unspaced script says about as much as three letters.
    if len(text) + 2 * unspaced < (_SENTENCE if ends_in_stop else _UNPUNCTUATED_SENTENCE):
        return None
    finer = _OWN_SEGMENTER if 2 * unspaced > len(text) else "use ablation.unit=word"
    return f"No sentence ends inside it: punctuate it, or {finer}."
