"""Why a model said that: each reply and its strongest sources, for a terminal and for a page."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, takewhile
from typing import Any, NamedTuple

import pandas as pd

from jaxfid.core import Conversation, Message, digest
from jaxfid.core.conversation import DEFINITION
from jaxfid.core.digits import share
from jaxfid.core.errors import counted, listed, visible
from jaxfid.core.notes import as_note
from jaxfid.core.objective import Occurrence
from jaxfid.data.logs import Log
from jaxfid.report.html import rendered
from jaxfid.report.text import plain, shortened
from jaxfid.study.attributions import Outcome, outcomes, recurring
from jaxfid.study.logged import Check, is_among
from jaxfid.study.study import Study

#: The terminal's lines for the answer. With all that follows it, that fills a small screen.
_MOST_LINES, _MOST_NOTES = 12, 2
#: Of a row: a reply, an event and a source.
_LEAST_LINES = 3
_MOST_SOURCES, _MOST_SOURCES_ON_PAGE = 3, 8
_MOST_ROWS_ON_PAGE, _MOST_RECURRING_ON_PAGE = 100, 40
_MOST_ROWS_IN_NOTEBOOK = 5
_WIDTH, _PLACE_WIDTH = 100, 24
#: Fewer rows all fit the terminal, and are read one by one.
_FEWEST_TO_RANK = 5
#: These are about statistics and settings that an explanation does not use.
_UNRELATED_NOTES = ("repeated_prompts", "reply_left_out", "sampled_model", "same_label")

_SIZES = {
    "nats": "Sizes are in nats: deleting a source of +2.3 divides {} by 10.",
    "probability": "Sizes are the share of replies that a deletion changes, with a 95% interval.",
    "points": "Sizes are the points of the expected score that a deletion takes away.",
}


class Source(NamedTuple):
    size: str
    #: A document's id, or else where the text stands.
    place: str
    text: str
    #: Of its piece of the painted prompt.
    anchor: str = ""


@dataclass(frozen=True)
class Finding:
    """An outcome in words."""

    outcome: Outcome

    @property
    def heading(self) -> str:
        outcome, objective = self.outcome, self.outcome.study.objective
        if isinstance(objective, Occurrence):
            event = objective.event
            what = event.argument if event.kind == "calls" else f"“{event.argument}”"
            return f"The reply {event.kind} {what}{self._how_often}"
        if outcome.unit == "points":
            return f"The expected score is {outcome.text}"
        text = f"“{shortened(outcome.text, 2 * _WIDTH)}”" if outcome.text else "No label"
        return text + self._how_often

    @cached_property
    def sources(self) -> list[Source]:
        prompt = self.outcome.study.conversations[self.outcome.row]
        return [
            Source(
                _size(line), _place(line, prompt), _trimmed(line["text"]), _anchor(self.outcome, at)
            )
            for at, line in self.outcome.sources.head(_MOST_SOURCES_ON_PAGE)
            .to_dict("index")
            .items()
        ]

    @property
    def without_source(self) -> str:
        outcome = self.outcome
        if outcome.segments.empty:
            return "The prompt has no text to delete."
        if outcome.segments["size"].isna().all():
            return "The model gave no usable answer, so nothing was measured."
        if outcome.replies and not outcome.probability:
            return (
                "The model never did this, so it has no source. task.event can name something else."
            )
        if outcome.segments["stands_out"].any():
            return "Nothing in the prompt stands out as its source, and some text works against it."
        return "Nothing in the prompt stands out from noise."

    @property
    def _how_often(self) -> str:
        likely, replies = self.outcome.probability, self.outcome.replies
        if pd.isna(likely):
            return ""
        if replies:
            return f" (in {round(likely * replies)} of {replies} sampled replies)"
        return f" (probability {share(likely)})"


class Piece(NamedTuple):
    """A stretch of a message. It is painted if it has a size."""

    text: str
    size: float | None = None
    #: From 0 to 1.
    shade: float = 0
    is_strongest: bool = False
    anchor: str = ""


@dataclass(frozen=True)
class Reply:
    """All that one model's explanation says of one row."""

    name: str
    log: Log
    findings: list[Finding]

    @property
    def logged(self) -> str:
        """The reply, where the findings' headings do not spell it out."""
        is_spelt = self.findings[0].outcome.study.objective.by_sentence
        return self.log.reply.shown.strip() if self.log.reply and not is_spelt else ""

    def lines(self, room: int, named: bool) -> list[str]:
        """Each finding gets as many sources as there is `room` for."""
        name, findings = f"Row {self.name}: " if named else "", self.findings
        lines = [shortened(f"{name}Reply: {self.logged}", _WIDTH)] if self.logged else []
        if 2 * len(findings) > (room := room - len(lines)):
            strongest = sorted(findings, key=lambda finding: -finding.outcome.sources["size"].sum())
            findings = sorted(strongest[: max((room - 1) // 2, 1)], key=self.findings.index)
        most = min(max(room // len(findings) - 1, 1), _MOST_SOURCES)
        shown = [finding.sources[:most] for finding in findings]
        aligned = iter(_aligned(list(chain(*shown))))
        for finding, sources in zip(findings, shown, strict=True):
            lines.append(shortened(("" if lines else name) + finding.heading, 2 * _WIDTH))
            lines += [next(aligned) for _ in sources] or [f"  {finding.without_source}"]
        if left := len(self.findings) - len(findings):
            lines.append(f"And {counted(left, 'more sentence')}.")
        return lines

    @property
    def prompt(self) -> list[tuple[str, list[Piece]]]:
        """Each speaker's text. A segment is painted with its largest part in any finding."""
        first = self.findings[0].outcome
        prompt, marked = first.study.conversations[first.row], []
        for outcome in (finding.outcome for finding in self.findings):
            segments = outcome.segments[outcome.segments["stands_out"]]
            marked.append(segments.assign(strongest=segments.index.isin(outcome.sources.index[:1])))
        segments = pd.concat(marked).sort_values(["strongest", "size"], ascending=False)
        segments = segments[~segments.index.duplicated()].sort_values("start")
        return [
            (_speaker(prompt, turn), list(_pieces(message.shown, segments, turn, first)))
            for turn, message in enumerate(prompt.turns)
            if message.shown
        ]


@dataclass(frozen=True)
class Account:
    """One model's explanation of all rows."""

    #: As it is shown.
    model: str
    replies: list[Reply]
    ranking_title = "Recurring text, with the rows where it is a source and its mean size in those"

    @cached_property
    def outcomes(self) -> list[Outcome]:
        return [finding.outcome for reply in self.replies for finding in reply.findings]

    @cached_property
    def recurring(self) -> pd.DataFrame:
        return recurring(self.outcomes)

    @cached_property
    def ranking(self) -> list[Source]:
        """The recurring text that is a source, where there are enough rows to rank it."""
        if len(self.replies) < _FEWEST_TO_RANK:
            return []
        lines = self.recurring.query("source_in > 0").head(_MOST_RECURRING_ON_PAGE)
        return [
            Source(
                f"{line['mean_size']:+.2f}",
                f"{line['source_in']} of {line['rows']} rows",
                _trimmed(line["text"]),
            )
            for line in lines.to_dict("records")
        ]

    @property
    def unranked(self) -> str:
        never = int((self.recurring["source_in"] == 0).sum())
        return (
            f"A source in no row: {never:,} of {counted(len(self.recurring), 'recurring segment')}."
        )

    @property
    def whose(self) -> str:
        """Who was asked, and who wrote the reply."""
        first, opening = self.outcomes[0], f"These are the sources for {self.model}"
        names = [first.model, first.study.models[first.model].info.facts.model]
        logs = [reply.log for reply in self.replies if reply.log.reply]
        others = dict.fromkeys(log.model for log in logs if not is_among(log.model, names))
        noun = "reply" if len(self.replies) == 1 else "replies"
        if named := [shortened(name, 40) for name in others if name]:
            theirs = sum(bool(log.model) and log.model in others for log in logs)
            which = f"{theirs:,} of the" if theirs < len(self.replies) else "the"
            return f"{opening}, but {listed(named, 2)} wrote {which} {noun}."
        if others:
            return f"{opening}. The log does not say which model wrote the {noun}."
        return f"{opening}, which wrote the {noun}." if logs else f"{opening}."

    @property
    def sizes(self) -> str:
        are_odds = {bool(outcome.study.objective.labels) for outcome in self.outcomes}
        names = ["the odds" if flag else "the probability" for flag in sorted(are_odds)]
        return _SIZES[self.outcomes[0].unit].format(" or ".join(names))

    @property
    def coverage(self) -> str:
        """What a search, or a failure, left out."""
        sizes = pd.concat(reply.findings[0].outcome.segments["size"] for reply in self.replies)
        if not sizes.isna().any():
            return ""
        return f"{sizes.count():,} of {len(sizes):,} segments were measured."

    def lines(self, room: int) -> list[str]:
        """Any ranking, and then as many rows as there is `room` for."""
        lines, count = list[str](), len(self.replies)
        if self.ranking:
            lines = [f"{self.ranking_title}:", *_aligned(self.ranking[: room - 2]), self.unranked]
        for done, reply in enumerate(self.replies):
            more = reply.lines(max(room // count, _LEAST_LINES), named=count > 1)
            if lines and len(lines) + len(more) > room:
                return [*lines, f"And {counted(count - done, 'more row')}."] if done else lines
            lines += more
        return lines


@dataclass(frozen=True)
class ExplanationView:
    studies: Sequence[Study]
    #: By the name of the task, and then by row.
    logs: Mapping[str, Mapping[int, Log]] = field(default_factory=dict)
    check: Check | None = None

    @cached_property
    def accounts(self) -> list[Account]:
        replies = defaultdict[str, dict[tuple[int, str], Reply]](dict)
        names: dict[str, str] = {}
        for study in self.studies:
            logs, names = self.logs.get(study.task.name, {}), study.names | names
            for outcome in chain(*(outcomes(study, model) for model in study.models)):
                new = Reply(study.row_name(outcome.row), logs.get(outcome.row, Log()), [])
                reply = replies[outcome.model].setdefault((outcome.row, study.task.name), new)
                reply.findings.append(Finding(outcome))
        return [
            Account(names[model], [rows[row] for row in sorted(rows)])
            for model, rows in replies.items()
        ]

    @property
    def recurring(self) -> pd.DataFrame:
        """The lines of recurring.csv."""
        return pd.concat([account.recurring for account in self.accounts], ignore_index=True)

    @cached_property
    def notes(self) -> list[str]:
        """The warnings first."""
        notes = dict.fromkeys(as_note(note) for study in self.studies for note in study.notes)
        related = (note for note in notes if note.code not in _UNRELATED_NOTES)
        skipped = list(dict.fromkeys(row for study in self.studies for row in study.skipped_rows))
        left_out = [f"Left out: {listed(skipped, 3)}."] if skipped else []
        return [*left_out, *sorted(related, key=lambda note: note.severity != "warning")]

    @property
    def offer(self) -> str:
        """How to check the explanation on the model that wrote the reply."""
        if not (check := self.check):
            return ""
        if not check.model:
            return "To check on that model, name it:"
        if not (quote := check.quote):
            return f"To check on {check.model}:"
        price = f", with about {quote.input_tokens:,} input tokens in all"
        if quote.most_usd is not None:
            price = f" and {rounded_up(quote.most_usd, 2)}"
        return f"To check on {check.model} (up to {counted(quote.calls, 'call')}{price}):"

    @property
    def command(self) -> str:
        if not (check := self.check):
            return ""
        event = [f"task.event={check.event}"] if check.event else []
        return shlex.join(["jaxfid", "explain", *check.arguments, *event])

    def __str__(self) -> str:
        return visible("\n".join(self._lines()))

    def page(self) -> str:
        return rendered("explanation.html", view=self, most_rows=_MOST_ROWS_ON_PAGE, is_page=True)

    def fragment(self) -> str:
        """For a notebook."""
        return rendered(
            "explanation.html", view=self, most_rows=_MOST_ROWS_IN_NOTEBOOK, is_page=False
        )

    def _lines(self) -> Iterator[str]:
        for account in self.accounts:
            yield from account.lines(_MOST_LINES // len(self.accounts))
            yield ""
            yield f"{account.sizes} {account.coverage}".strip()
            yield account.whose
            if account is not self.accounts[-1]:
                yield ""
        if self.check:
            yield f"{self.offer}\n  {self.command}"
        warnings = [note for note in self.notes if as_note(note).severity == "warning"]
        if len(warnings) > _MOST_NOTES:
            warnings[_MOST_NOTES - 1] += f" (The page has {len(warnings) - _MOST_NOTES} more.)"
        yield from (f"Note: {note}" for note in warnings[:_MOST_NOTES])


def explained_tables(studies: Sequence[Study]) -> dict[str, pd.DataFrame]:
    """The lines of prompts, segments and sources.parquet."""
    parts = {
        "prompts": [study.prompt_table() for study in studies],
        "segments": [study.segment_table() for study in studies],
        "sources": [study.source_table() for study in studies],
    }
    return {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}


def rounded_up(usd: float, digits: int) -> str:
    """So that a bound on a price is still one."""
    return f"${math.ceil(usd * 10**digits) / 10**digits:,.{digits}f}"


def _size(line: Mapping[Any, Any]) -> str:
    interval = f" ({line['low']:.2f} to {line['high']:.2f})" if "low" in line else ""
    return f"{line['size']:+.2f}{interval}"


def _place(line: Mapping[Any, Any], prompt: Conversation) -> str:
    block, message = plain(line.get("block")), prompt.turns[line["turn"]]
    if message.role == DEFINITION:
        return f"tool {message.name}"
    if tool := _answered_tool(prompt, message):
        return f"{tool}: {block or 'result'}"
    if not block and (name := plain(line["field"])) and (item := plain(line["item"])) is not None:
        return f"{name}[{item}]"
    return str(block or message.role)


def _speaker(prompt: Conversation, turn: int) -> str:
    message = prompt.turns[turn]
    if message.role == DEFINITION:
        return f"definition of {message.name}"
    if turn == len(prompt.messages):
        return "the start of the reply"
    if tool := _answered_tool(prompt, message):
        return f"result of {tool}"
    return f"{message.role} ({message.name})" if message.name else message.role


def _answered_tool(prompt: Conversation, result: Message) -> str | None:
    """Some vendors use an id again, so the latest call before the result counts."""
    earlier = takewhile(lambda message: message is not result, prompt.messages)
    names = {call.id: call.name for message in earlier for call in message.tool_calls}
    return names.get(result.tool_call_id) if result.tool_call_id else None


def _trimmed(text: str) -> str:
    """A segment of JSON takes along the comma before it, or the escaped line break after it."""
    return text.strip().removeprefix(",").removesuffix("\\n").strip() or text.strip()


def _anchor(outcome: Outcome, segment: object) -> str:
    return f"s{digest([outcome.model, outcome.study.task.name, str(segment)])[:10]}"


def _pieces(text: str, segments: pd.DataFrame, turn: int, outcome: Outcome) -> Iterator[Piece]:
    done, scale = 0, 1 if outcome.unit == "probability" else segments["size"].abs().max()
    for at, line in segments[segments["turn"] == turn].to_dict("index").items():
        marked, size = _trimmed(line["text"]), line["size"]
        start = line["start"] + line["text"].index(marked)
        yield Piece(text[done:start])
        done = start + len(marked)
        yield Piece(marked, size, abs(size) / scale, line["strongest"], _anchor(outcome, at))
    yield Piece(text[done:])


def _aligned(sources: Sequence[Source]) -> list[str]:
    """A line for each, in columns."""
    places = [shortened(source.place, _PLACE_WIDTH) for source in sources]
    size_width = max((len(source.size) for source in sources), default=0)
    place_width = max(map(len, places), default=0)
    return [
        f"  {source.size:>{size_width}}  {place:<{place_width}}  {shortened(source.text, _WIDTH)}"
        for source, place in zip(sources, places, strict=True)
    ]
