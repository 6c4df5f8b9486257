"""The parts of an audit that follow its levels. Each is a few sentences above its tables."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from jaxfid.auditing.breakdown import Driver, Grouping
from jaxfid.auditing.change import Change, Difference
from jaxfid.auditing.decision import Decision
from jaxfid.auditing.levels import Candidate, Level
from jaxfid.auditing.stopping import Stopping
from jaxfid.auditing.top import Kind, Rule, TopMatch
from jaxfid.auditing.verdict import Verdict
from jaxfid.core import Note
from jaxfid.core.digits import share
from jaxfid.core.errors import counted, listed
from jaxfid.report.grids import Cell, Grid, Section, estimate, make_grid, percent
from jaxfid.report.text import MISSING, joined, number, quoted, shortened
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.study.fidelity import FIXED_TEXT
from jaxfid.study.study import Study

#: A share of less than this is lost in rounding.
_VISIBLE = 0.005
#: With more labels than this, the commonest confusions are listed in place of a matrix.
_MOST_LABELS = 12
_MOST_LINES, _MOST_SENTENCES = 10, 6

TOP_GAPS = {
    "only text": "the target gives only text, so most prompts show no top segment",
    "no choice": "no prompt has values for all segments that vary, with one that stands out",
}
_RULES = {
    "last": "always the last segment",
    "first": "always the first segment",
    "longest": "the longest segment",
    "shared words": "the most words shared with the question",
}
#: In a table, and in a sentence.
_STATISTICS = {
    "fidelity": ("fidelity", "{level} fidelity"),
    "top1": ("same top", "share of right top segments"),
    "same_label": ("same label", "share of the same labels"),
}
_MATCHED_BY = {
    "id": "their ids",
    "whole": "their text",
    "text": "their text",
    "row": "their row numbers",
}
_TONES = {"better": "qualifies", "worse": "fails", "unclear": "undecided"}


def kind_name(kind: Kind) -> str:
    if kind.group == "position":
        return f"the {kind.name} segment"
    if kind.group == "role":
        return f"the {kind.name} text"
    if kind == ("field", FIXED_TEXT):
        return "the template's own text"
    return f"the {'field' if kind.group == 'field' else 'text'} {quoted(kind.name)}"


def rule_name(rule: Rule) -> str:
    return _RULES.get(rule.picks) or "a fit to " + (rule.feature or "the text's surface")


def grouping_name(grouping: Grouping, verdict: Verdict) -> str:
    if grouping.source == "field":
        taken = any(other.column == "field" for other in verdict.groupings)
        return "the prompt's field" if taken else "field"
    return "the target's confidence" if grouping.column is None else grouping.column


def why_not_compared(difference: Difference, change: Change) -> str | None:
    shared = counted(difference.gain.prompts, "prompt")
    reasons = {
        "other task": f"it is of the task {change.earlier.task}, and shares no text with "
        f"{change.now.task}",
        "absent": "the earlier audit has no such figure",
        "sampled": "sampled fidelity is not compared between audits",
        "few prompts": f"they share {shared}, and {FEWEST_PROMPTS} are needed",
        "constant": "a signal is constant on the prompts that they share",
    }
    return reasons[difference.obstacle] if difference.obstacle else None


def by_contest(level: Level) -> list[dict[str, TopMatch]]:
    """The candidates' matches among all segments, and then those without the dominant kind."""
    names = [candidate.name for candidate in level.measured]
    contests = zip(*(candidate.tops for candidate in level.measured), strict=True)
    return [dict(zip(names, matches, strict=True)) for matches in contests]


def by_share(drivers: list[Driver]) -> list[list[Driver]]:
    """Fields, roles and so on, each with the largest first."""
    groups = dict.fromkeys(driver.kind.group for driver in drivers)
    ordered = sorted(drivers, key=lambda driver: -driver.share)
    return [[driver for driver in ordered if driver.kind.group == group] for group in groups]


class Sections:
    """The sentences are about the leading candidate."""

    def __init__(self, verdict: Verdict, study: Study) -> None:
        self._verdict, self._objective, self._names = verdict, study.objective, study.names
        self._target = self._names[verdict.target]
        self._leader = self._names[verdict.leader_name] if verdict.leader_name else None

    @cached_property
    def sentences(self) -> dict[str, list[str]]:
        """Of each part that has any, by the name of its table."""
        verdict, parts = self._verdict, {"top": self._top_sentences()}
        if verdict.change:
            parts["change"] = self._change_sentences(verdict.change)
        if verdict.stopping:
            parts["stopping"] = _stopping_sentences(verdict.stopping)
        return {name: list(sentences) for name, sentences in parts.items()}

    def top(self, unit: str) -> Section | None:
        grids: dict[bool, list[Grid]] = {True: [], False: []}
        for level in self._verdict.levels.values():
            for contest in by_contest(level):
                without = next(iter(contest.values())).without
                title = f"Without {kind_name(without)}" if without else f"All {unit}s that vary"
                matches = ((self._names[n], top) for n, top in contest.items() if top.top1.prompts)
                if lines := [_top_line(*match) for match in matches]:
                    grids[level.metric.cross].append(make_grid(title, lines, texts=2))
        if not any(grids.values()):
            return None
        return Section(
            title=f"How often the top {unit} is the same",
            name=f"Top {unit}",
            sentences=[],
            is_closed=True,
            grids=grids[False],
            key=f"The top {unit} is the one whose edit moves a model most, in either direction, "
            "fixed text aside. A prompt that a candidate has no answer for is a miss. "
            "“No model” is the best rule from position, "
            "length and the words shared with the question, fitted on other prompts. "
            f"“In top three” is how often the top {unit} of {self._target} is among the "
            "candidate’s three strongest. “Within prompts” is the fidelity once each prompt’s mean "
            "is removed. Brackets hold 95% intervals.",
            folded=grids[True],
            folded_title="The same, by the candidates’ internal signals",
        )

    def how_often(self, candidate: Candidate) -> str | None:
        """How often it has the target's top segment, or else its label."""
        if (top := candidate.top).top1.prompts:
            text = (
                f"{self._names[candidate.name]} picks the part of the prompt that moves "
                f"{self._target} most on {share(top.top1.value)} of {top.top1.prompts:,} prompts"
            )
            if top.rule:
                better = "against" if top.beats_baseline else "which does not beat"
                text += f", {better} {share(top.top1_baseline)} for the best rule with no model"
            return f"{text}."
        if (same := candidate.labels.same).prompts:
            return f"It gives the label of {self._target} on {share(same.value)} of the prompts."
        return None

    def _top_sentences(self) -> Iterator[str]:
        """The leader's, or else the first candidate's."""
        levels, leader = self._verdict.levels.values(), self._verdict.leader_name
        tried = [candidate for level in levels for candidate in level.measured if candidate.tops]
        for candidate in sorted(tried, key=lambda candidate: candidate.name != leader)[:1]:
            if gap := candidate.top.gap:
                yield f"The top segments were not compared: {TOP_GAPS[gap]}."
            else:
                yield str(self.how_often(candidate))

    def drivers(self, unit: str) -> Section | None:
        if not (drivers := self._verdict.drivers):
            return None
        strongest = (driver for group in by_share(drivers) for driver in group[:_MOST_LINES])
        lines = [
            {
                "Part of the prompt": shortened(driver.kind.name, 160),
                "Kind": driver.kind.group.removeprefix("recurring "),
                "Share of the effect": percent(driver.share, bar=True),
                f"The same for {self._leader or 'the candidate'}": percent(driver.candidate_share),
                f"Share of the {unit}s": percent(driver.share_of_segments),
                f"Holds the top {unit}": percent(driver.top_share),
                "Mean effect": number(driver.mean_effect, "+.2f"),
                "Prompts": f"{driver.prompts:,}",
            }
            for driver in strongest
            if driver.share >= _VISIBLE
        ]
        rest = " drivers.csv has the weaker ones too." if len(lines) < len(drivers) else ""
        return Section(
            title=f"What drives {self._target}",
            name="What drives the target",
            is_closed=True,
            sentences=[],
            grids=[make_grid("", lines, texts=2)],
            key=f"“Share of the effect” is of all the attributions of {self._target}, added up "
            "without their signs. Text matters more than most where that exceeds its share of the "
            f"{unit}s.{rest}",
        )

    def labels(self) -> Section | None:
        verdict = self._verdict
        names = sorted(verdict.confusions, key=lambda name: name != verdict.leader_name)
        matrices = [self._confusion(name, verdict.confusions[name]) for name in names]
        lines = [
            {
                "Model": self._names[name],
                "Right [95% interval]": percent(right.value, right.lo, right.hi, bar=True),
                "Prompts": f"{n:,}",
            }
            for name, (right, n) in verdict.accuracies.items()
        ]
        if not matrices and not lines:
            return None
        return Section(
            title="Which labels the models choose",
            name="Labels",
            is_closed=True,
            sentences=[],
            grids=[*matrices[:1], make_grid("Against the true answers", lines)],
            folded=matrices[1:],
            folded_title="The other candidates’ labels against the target’s",
        )

    def _confusion(self, name: str, counts: Counter[tuple[str, str]]) -> Grid:
        totals = Counter(label for label, _ in counts.elements())
        seen = {label for pair in counts for label in pair}
        order = [label for label in self._objective.labels if label in seen]
        candidate = self._names[name]
        if len(order) > _MOST_LABELS:
            mistakes = Counter({pair: n for pair, n in counts.items() if pair[0] != pair[1]})
            lines = (
                {
                    "The target’s label": shortened(right),
                    "The candidate’s": shortened(given),
                    "Prompts": f"{count:,}",
                    "Of the target’s": percent(count / totals[right]),
                }
                for (right, given), count in mistakes.most_common(_MOST_LINES)
            )
            return make_grid(f"The commonest confusions of {candidate}", lines, texts=2)

        def cell(row: str, column: str) -> Cell:
            count, tone = counts[row, column], "qualifies" if row == column else "fails"
            return Cell(f"{count:,}", tone=tone, size=count / totals[row] if count else 0)

        return Grid(
            f"Prompts by the label of {self._target} (down) and of {candidate} (across)",
            ["", *(shortened(label, 30) for label in order)],
            [[Cell(shortened(row, 30)), *(cell(row, column) for column in order)] for row in order],
            matrix=True,
        )

    def change(self) -> Section | None:
        if (change := self._verdict.change) is None:
            return None
        lines = []
        for difference in change.differences:
            if trend := difference.trend:
                cell = estimate if difference.statistic == "fidelity" else percent
                value, lo, hi, unit = _gain_texts(difference)
                lines.append(
                    {
                        "Candidate": self._names[difference.candidate],
                        "Figure": f"{difference.level}: {_STATISTICS[difference.statistic][0]}",
                        "Change": Cell(trend, tone=_TONES[trend]),
                        "Earlier": cell(difference.earlier),
                        "Now": cell(difference.now),
                        "Difference [95% interval]": Cell(value + unit, f"[{lo}, {hi}]"),
                        "Prompts": f"{difference.gain.prompts:,}",
                    }
                )
        return Section(
            title="Since the earlier audit",
            sentences=self.sentences["change"],
            grids=[],
            folded=[make_grid("", lines, texts=3)] if lines else [],
            folded_title="Every figure, on the prompts that the two audits share",
        )

    def _change_sentences(self, change: Change) -> Iterator[str]:
        compared = [difference for difference in change.differences if difference.trend]
        if not compared:
            reasons = (why_not_compared(difference, change) for difference in change.differences)
            why = next(reasons, "this audit has no figure")
            yield Note("not_compared", f"Nothing could be compared with the earlier audit: {why}.")
            return
        moved = [difference for difference in compared if difference.trend != "unclear"]
        other = f" of {change.earlier.target}" if change.earlier.target != change.now.target else ""
        trends = Counter(difference.trend for difference in moved).most_common()
        counts = [f"{counted(count, 'figure')} got {trend}" for trend, count in trends]
        most = max(difference.gain.prompts for difference in compared)
        yield (
            f"Against the earlier audit{other}, on up to {most:,} prompts matched by "
            f"{_MATCHED_BY[change.matched_by]}, {joined(counts) or 'no figure clearly changed'}."
        )
        if change.reworded:
            yield Note(
                "reworded",
                "No prompt reads as it did then. Unless these are the same rows in another "
                "wording, a difference may come from the rows themselves.",
            )
        moved.sort(key=lambda difference: difference.gain.value)
        for difference in moved[:_MOST_SENTENCES]:
            who = self._names[difference.candidate]
            what = _STATISTICS[difference.statistic][1].format(level=difference.level)
            if difference.earlier_candidate != difference.candidate:
                who += f", in place of {difference.earlier_candidate}"
            if difference.statistic == "top1" and difference.level == "cross-level":
                what += " by its internals"
            form = "{:.3f}".format if difference.statistic == "fidelity" else share
            _, lo, hi, unit = _gain_texts(difference)
            moves = "rose" if difference.trend == "better" else "fell"
            ends = f"{form(difference.earlier)} to {form(difference.now)}"
            yield Note(
                moves,
                f"For {who}, the {what} {moves} from {ends} "
                f"(95% interval of the change: {lo} to {hi}{unit}).",
                "info",
            )

    def stopping(self) -> Section | None:
        sentences = self.sentences.get("stopping")
        return Section("Stopping early", sentences, []) if sentences else None

    def groups(self) -> Section | None:
        grids = [self._groups(grouping) for grouping in self._verdict.groupings]
        if not any(grid.lines for grid in grids):
            return None
        confidence = "unknown where it did not list a label"
        if self._objective.by_sentence:
            confidence = "the response’s log-probability for each character"
        sentence = (
            "Fidelity within groups, with the number of their prompts in brackets; shaded where it "
            "is surely below the bar. A group in which the target varies little has a lower "
            "fidelity for that reason alone, and a small one is noisy. The target’s confidence is "
            f"{confidence}."
        )
        return Section("Where it fails", [sentence], grids, is_closed=True)

    def _groups(self, grouping: Grouping) -> Grid:
        """A group in which no candidate was measured has no column."""
        measured = grouping.measured
        groups = [
            group
            for group in grouping.sizes
            if any(decisions[group].measured for decisions in measured.values())
        ]

        def cell(decision: Decision) -> Cell:
            figure = estimate(decision.value, decision.lo, decision.hi)
            sign = "inverted " if decision.inverted else "(r < 0) " if decision.r < 0 else ""
            aside = ("\n" if len(groups) > 4 else " ").join([figure.aside, f"n {decision.n:,}"])
            return Cell(sign + figure.text, aside, "fails" if decision.outcome == "fails" else "")

        by = grouping_name(grouping, self._verdict)
        headings = (f"{shortened(group, 40)} ({grouping.sizes[group]:,})" for group in groups)
        lines = [
            [Cell(self._names[name]), *(cell(decisions[group]) for group in groups)]
            for name, decisions in measured.items()
        ]
        title = f"{grouping.level.name.capitalize()} fidelity by {by}"
        return Grid(title, ["Candidate", *headings], lines)


def _stopping_sentences(stopping: Stopping) -> Iterator[str]:
    drawn = f"{stopping.prompts:,} of the {stopping.available:,} prompts, drawn at random"
    verdict = f"The verdict on {joined(stopping.required)}" if stopping.required else "The verdict"
    if halted := stopping.halted:
        why = "the next round could not be finished"
        if halted.models:
            why = f"{listed(halted.models)} stopped in round {len(stopping.looks) + 1}"
        elif halted.cause == "not stored":
            why = "the store lacks the scores of the next round"
        yield Note("halted", f"Not settled: {why}. The verdict is that of {drawn}.")
    elif not (left := stopping.available - stopping.prompts):
        state = "settled only with" if stopping.settled else "is not wholly settled, even with"
        yield f"{verdict} {state} all {counted(stopping.available, 'prompt')}."
    else:
        yield f"{verdict} settled after {counted(len(stopping.looks), 'round')}, on {drawn}."
        text = f"That saved {counted(left, 'prompt')} ({left / stopping.available:.0%})"
        if (saving := stopping.saving) and saving.variants:
            text += f", or {counted(saving.variants, 'variant')} for each model"
        if saving and saving.calls:
            text += f", with {counted(saving.calls, 'API call')}"
            text += f" that would cost about ${saving.usd:,.3g}" if saving.usd else ""
        yield f"{text}."


def _top_line(name: str, match: TopMatch) -> dict[str, Cell | str]:
    if match.beats_baseline is None:
        outcome = Cell(MISSING)
    elif match.beats_baseline:
        outcome = Cell("yes", tone="qualifies")
    elif match.top1.value > match.top1_baseline:
        outcome = Cell("not clearly", tone="undecided")
    else:
        outcome = Cell("no", tone="fails")

    def beside(cell: Cell, baseline: Cell) -> Cell:
        aside = f"(no model {baseline.text})"
        return cell if baseline.text == MISSING else replace(cell, aside=aside)

    return {
        "Candidate": name,
        "Better than no model": outcome,
        "Same top": percent(match.top1.value, match.top1.lo, match.top1.hi, bar=True),
        "No model": percent(match.top1_baseline),
        "Chance": percent(match.top1_chance),
        "In top three": beside(percent(match.top3.value), percent(match.top3_baseline)),
        "Fidelity": estimate(match.pooled.fidelity.value),
        "Within prompts": beside(
            estimate(match.within.fidelity.value), estimate(match.within.baseline)
        ),
        "Prompts": f"{match.top1.prompts:,}",
    }


def _gain_texts(difference: Difference) -> tuple[str, str, str, str]:
    """The gain, the ends of its interval, and their unit."""
    is_share = difference.statistic != "fidelity"
    value, lo, hi = (f"{100 * x:+.1f}" if is_share else f"{x:+.3f}" for x in difference.gain[:3])
    return value, lo, hi, " points" if is_share else ""
