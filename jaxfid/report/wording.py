"""An audit in words that need no knowledge of the paper: one view for every page and the terminal.

It opens with a `Recommendation` and its `Figure`s. Whatever limits an outcome is a `Note`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import copysign
from typing import NamedTuple

from jaxfid.auditing.breakdown import THIRDS
from jaxfid.auditing.decision import FEWEST_TO_QUALIFY
from jaxfid.auditing.levels import SUBSETS_A_SEGMENT, Candidate, Level
from jaxfid.auditing.verdict import Verdict
from jaxfid.core import Note
from jaxfid.core.digits import share, with_interval, written
from jaxfid.report.columns import cells, reason_for, swapped_labels
from jaxfid.report.grids import Cell, Grid, estimate, make_grid
from jaxfid.report.sections import Sections, grouping_name
from jaxfid.report.text import joined, known, quoted, with_verb
from jaxfid.signals.outputs import PRED, is_sampled
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.stats.shares import Estimate
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import Study
from jaxfid.study.versions import provenance

_QUESTIONS = {
    "prediction": "Does a candidate lean the way {} does, prompt by prompt?",
    "attribution": "Does editing a part of the prompt move a candidate as it moves {}?",
    "cross-level": "Do a candidate's internal signals show which parts {} relies on?",
}
_CLAIMS = {
    "prediction": "To predict how {} leans",
    "attribution": "To explain which text drives {}",
    "cross-level": "To explain {} by another model's internals",
}
_USES = {
    "attribution": "Use {candidate} to explain which text drives {target}",
    "cross-level": "Use the internals of {candidate} to explain which text drives {target}",
    "prediction": "Use {candidate} to predict how {target} leans",
}
_UNMET = {
    "qualifies": "{} changed since the replies were stored; api.refresh=true asks again",
    "undecided": "it is undecided",
    "fails": "every measured candidate fails",
    "not measured": "it was not measured",
}
_ASK_DIRECTLY = "ask {target} directly, with command=explain"
#: What would settle an outcome that these leave open.
_REMEDIES = {
    "missing values": "Get the missing values, with a higher api.top_k or api.readout=path",
    "silent prompts": "Use its log-probabilities, or rows on which it is less sure",
    "few subsets": f"Raise ablation.subsets to {SUBSETS_A_SEGMENT} for each segment of the longest "
    "prompt, or use ablation.method=leave_one_out",
    "recurring text": "Add rows with text of their own",
    "one segment": "Cut the text finer, as with ablation.unit=word, or use longer rows",
}


@dataclass(frozen=True)
class Recommendation:
    """`model` is as typed. It and `level` are None where no candidate qualifies. There is a
    `next_step` wherever none qualifies for the strongest claim that was measured."""

    model: str | None
    level: str | None
    headline: str
    how_often: str | None
    caution: str | None
    next_step: str | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, (self.headline, self.how_often, self.caution, self.next_step)))


class Figure(NamedTuple):
    """One of those that decide. `beside` is what its value is to be read against."""

    title: str
    value: str
    #: At 95%, where it has one.
    interval: str
    beside: str

    def __str__(self) -> str:
        interval = self.interval and f"95% interval {self.interval}"
        beside = "; ".join(filter(None, (interval, self.beside)))
        return f"{self.title}: {self.value}" + (f" ({beside})." if beside else ".")


class AuditView:
    """Models stand under their short names here."""

    def __init__(self, verdict: Verdict, comparison: Comparison) -> None:
        self.verdict, self.comparison, self.names = verdict, comparison, comparison.study.names
        self.target = self.names[verdict.target]
        self.leader = self.names[verdict.leader_name] if verdict.leader_name else None
        self.sections = Sections(verdict, comparison.study)
        self.levels = {
            name: LevelView(level, verdict, comparison.study)
            for name, level in verdict.levels.items()
        }

    def __str__(self) -> str:
        parts = [str(self.recommendation), "\n".join(map(str, self.figures)), *self.paragraphs]
        return "\n\n".join(filter(None, parts))

    @cached_property
    def recommendation(self) -> Recommendation:
        if self.verdict.leader is None:
            reason = reason_for(self.verdict.levels["prediction"].candidates[0])
            headline = f"No candidate could be compared with {self.target}: {reason}."
            advice = f"Try another candidate, or {_ASK_DIRECTLY.format(target=self.target)}."
            return Recommendation(None, None, headline, None, None, advice)
        level, leader = self.verdict.leader
        view, edits = self.levels[level.name], self.levels["attribution"]
        if leader.outcome != "qualifies":
            claim = "is shown to be" if leader.outcome == "undecided" else "is"
            headline = f"No candidate {claim} a faithful surrogate for {self.target}"
            headline += " yet." if leader.outcome == "undecided" else " in what was measured."
            nearest, why = f"For {level.name}, {self.leader} comes nearest.", view.why_not(leader)
            # An open question of answers must not hide a clear no on explaining.
            is_open = level.name == "prediction" and leader.outcome == "undecided"
            if is_open and why and edits.level.outcome == "fails":
                headline = f"No candidate explains {self.target}. Whether one predicts its answers "
                headline += "is undecided."
                failed = edits.why_not(edits.level.measured[0])
                why = Note(why.code, f"For attribution, {failed} For prediction, {why}")
            return Recommendation(None, None, headline, nearest, why, view.next_step(leader))
        headline = _USES[level.name].format(candidate=self.leader, target=self.target)
        scope = f"This holds for prompts like these, and for this version of {self.target}."
        caution = next(view.weakest_group(leader), Note("scope", scope, "info"))
        step: str | None = None
        answers = self.verdict.levels["prediction"].candidate(leader.name)
        if leader is not answers:
            passed = answers.outcome == "qualifies"
            headline += ", and to predict how it leans" if passed else ", but not for its answers"
        elif others := edits.level.measured:
            headline += ", but not to explain it"
            if edits.level.outcome != "qualifies":
                hopeful = (edits.level.with_outcome("undecided") or others)[0]
                step = edits.next_step(hopeful)
                if hopeful.held_back == "one segment" and (why := edits.why_not(hopeful)):
                    caution = Note(why.code, f"For attribution, {why}")
        headline += "." if leader.open_weights else ". Its weights are not known to be open."
        how_often = self.sections.how_often(leader)
        return Recommendation(leader.name, level.name, headline, how_often, caution, step)

    @property
    def figures(self) -> list[Figure]:
        """The leader's, at the level that it is recommended for or comes nearest at."""
        if self.verdict.leader is None:
            return []
        level, leader = self.verdict.leader
        edits = self.verdict.levels["attribution"].candidate(leader.name)
        return list(self.levels[level.name].figures(leader, leader if leader.tops else edits))

    @property
    def figure_grid(self) -> Grid:
        lines = (
            {"": title, "Value": value, "95% interval": interval, "Read against": beside}
            for title, value, interval, beside in self.figures
        )
        level = self.verdict.leader.level.name if self.verdict.leader else None
        return make_grid(f"{self.leader}, for {level}", lines, texts=4)

    @property
    def paragraphs(self) -> list[str]:
        """What follows the recommendation and the figures, where there are no tables."""
        sentences = self.sections.sentences
        paragraphs = [
            *(" ".join([level.answer, *level.details]) for level in self.levels.values()),
            *self.cautions,
            *(" ".join(sentences.get(name, ())) for name in ("change", "stopping")),
            self.gate,
        ]
        return list(filter(None, paragraphs))

    @cached_property
    def cautions(self) -> list[Note]:
        """The limits that bear on every level."""
        sampling, cautions = self.comparison.sampling, []
        if masses := self.verdict.low_label_mass:
            who = joined([f"{self.names[name]} ({mass:.1%})" for name, mass in masses.items()])
            text = (
                f"The labels hold less than half of the probability for {who}, so the figures "
                "describe a preference among the labels, and not what the model would say."
            )
            cautions.append(Note("low_label_mass", text))
        if self.verdict.groups_unknown:
            text = "audit.by was not applied: released scores have no columns without their data."
            cautions.append(Note("groups_unknown", text))
        cautions += [Note("sampled", " ".join(sampling.sentences(name))) for name in sampling.names]
        return cautions + provenance(self.comparison.study)

    @property
    def gate(self) -> str | None:
        if (gate := self.verdict.gate) is None:
            return None
        met, unmet = [], []
        changed = with_verb([self.names[name] for name in gate.changed], "has", "have")
        for level in gate.required:
            if passed := [self.names[name] for name in gate.met_by(level)]:
                met.append(f"for {level.name} by {joined(passed)}")
            else:
                unmet.append(f"for {level.name} ({_UNMET[level.outcome].format(changed)})")
        if unmet:
            return f"audit.require is not met {joined(unmet)}."
        return f"audit.require is met {'; '.join(met)}."

    @property
    def grids(self) -> list[Grid]:
        return [view.grid(deciding=True) for view in self.levels.values() if view.level.measured]

    @property
    def outcome(self) -> str:
        """The recommendation's colour."""
        return self.verdict.leader.candidate.outcome if self.verdict.leader else "fails"


class LevelView:
    def __init__(self, level: Level, verdict: Verdict, study: Study) -> None:
        self.level, self._verdict, self._names = level, verdict, study.names
        self._target, self._study, unit = study.names[verdict.target], study, study.objective.unit
        self.question = _QUESTIONS[level.name].format(self._target)
        self._compared = f"{unit} against {unit}" if level.metric == PRED else level.metric.title
        # That of a target that gives only text must not be taken for the paper's.
        self.statistic = "sampled fidelity" if is_sampled(level.metric) else "fidelity"

    @property
    def answer(self) -> str:
        level, measured = self.level, self.level.measured
        claim, passed = _CLAIMS[level.name].format(self._target), level.with_outcome("qualifies")
        kind = "measured candidates" if len(measured) < len(level.candidates) else "candidates"
        if not measured:
            return f"{claim}: not measured, since {reason_for(level.candidates[0])}."
        if len(passed) > 3:
            return f"{claim}, {len(passed)} of the {len(measured)} {kind} qualify."
        if passed:
            names = [self._names[candidate.name] for candidate in passed]
            return f"{claim}, {with_verb(names, 'qualifies', 'qualify')}."
        if level.with_outcome("undecided"):
            return f"{claim}, none qualifies yet: these prompts do not settle it."
        return f"{claim}, none qualifies."

    @cached_property
    def details(self) -> list[str]:
        """The best fidelity, and why candidates do not qualify where that figure does not say."""
        if not (measured := self.level.measured):
            return []
        best, bar, sentences = measured[0], self.level.bar, list[str]()
        value, lo, hi = with_interval(best.value, best.lo, best.hi, bar=bar)
        if best.r > 0 and not best.inverted:
            ends = f" (95% interval {lo} to {hi})" if lo else ""
            who = self._names[best.name]
            sentences = [
                f"{who} has a {self.statistic} of {value}{ends}, against a bar of {bar:g}."
            ]
        if known(best.fixed.value):
            fixed = written(best.fixed.value)
            sentences.append(f"Fixed text does not count; on that, it has {fixed}.")
        by_cause: dict[str, Note] = {}
        for candidate in measured:  # The tables have the others of each cause.
            if (note := self.why_not(candidate)) and note.code != "below_bar":
                by_cause.setdefault(note.code, note)
        sentences += [*by_cause.values(), *self.weakest_group(best)]
        if self.level.ceiling < bar:
            text = (
                f"{self._target} varies so much from call to call that even a perfect copy would "
                f"reach only about {written(self.level.ceiling)}."
            )
            sentences.append(Note("noisy_target", text))
        for reason, names in self.unmeasured.items():
            who = joined(names) if len(names) < 3 else f"{len(names)} candidates"
            sentences.append(Note("not_measured", f"Not measured for {who}: {reason}."))
        return sentences

    @property
    def reasons(self) -> list[Note]:
        """The details that no table shows."""
        notes = (detail for detail in self.details if isinstance(detail, Note))
        return [note for note in notes if note.code != "not_measured"]

    def figures(self, candidate: Candidate, edited: Candidate) -> Iterator[Figure]:
        """Those that were measured. `edited` is the same model, at a level with top segments."""
        bar, top, (same, label_bar, constant) = self.level.bar, edited.top, candidate.labels
        whole = Estimate(candidate.value, candidate.lo, candidate.hi)
        title = self.statistic.capitalize() + (", inverted" if candidate.inverted else "")
        yield _fidelity(title, whole, bar)
        if known(candidate.beyond.value):
            yield _fidelity("Beyond the baseline", candidate.beyond, bar / 2)
        if top.top1.prompts:
            beside = [f"{share(top.top1_baseline)} with no model"] if top.rule else []
            if top.unanswered:
                beside.append(f"{top.unanswered:,} unanswered count as misses")
            yield _share("Same top segment", top.top1, "; ".join(beside))
        if same.prompts:
            needs = "it is constant" if constant else f"needs {share(label_bar)}"
            yield _share("Same label", same, needs)
        gaps = ""
        if candidate.bounded and candidate.bounded.measured:
            gaps = f"fidelity {estimate(candidate.bounded.value, bar=bar)} with gaps filled"
        elif candidate.known < candidate.coverage:
            gaps = f"{share(candidate.known)} of what decides is known"
        yield Figure("Coverage", share(candidate.coverage), "", gaps)

    def why_not(self, candidate: Candidate) -> Note | None:
        """Of one that was measured; None if it qualifies."""
        if candidate.outcome == "qualifies":
            return None
        code, why = self._cause(candidate)
        state = "fails" if candidate.outcome == "fails" else "is undecided"
        if more := candidate.more_prompts:
            sure = candidate.prompts < FEWEST_PROMPTS or candidate.held_back == "few prompts"
            why += f": add at least {more:,}" if sure else f"; about {more:,} more may settle it"
        return Note(code, f"{self._names[candidate.name]} {state}, since {why}.")

    def _cause(self, candidate: Candidate) -> tuple[str, str]:
        target, labels = self._target, candidate.labels
        if candidate.held_back == "one segment":
            return "one_segment", (
                "most prompts have only one segment that varies, so they cannot show which text "
                f"drives {target}"
            )
        if candidate.prompts < FEWEST_PROMPTS or candidate.held_back == "few prompts":
            return "few_prompts", (
                f"a verdict needs {FEWEST_PROMPTS} distinct, usable prompts, and a yes needs "
                f"{FEWEST_TO_QUALIFY}, as fewer can miss rare disagreements. With "
                f"near-copies as one, it has {candidate.prompts:,}"
            )
        if swapped := swapped_labels(candidate):
            return "swapped", f"it swaps {swapped}"
        if candidate.inverted:
            return "inverted", f"it moves opposite to {target}"
        if labels.constant and (candidate.held_back == "constant" or candidate.outcome == "fails"):
            label = "one place" if self._study.objective.options else quoted(labels.constant)
            return "constant", f"it is constant: it answers {label} on every prompt"
        match candidate.held_back:
            case "baseline" if not known(candidate.beyond.value):
                why = f"a baseline with no ablation leaves nothing of {target} to explain"
            case "baseline":
                why = (
                    f"it has only {written(candidate.beyond.value)} beyond the baseline, which "
                    f"needs no ablation; these prompts must show it above {self.level.bar / 2:g}"
                )
            case "recurring text" if not known(candidate.unshared.value):
                why = "all of the edited text recurs in other rows"
            case "recurring text":
                why = (
                    "it is not shown to clear both the bar and the baseline without the text that "
                    f"recurs in other rows, where it has {written(candidate.unshared.value)}"
                )
            case "top segment":
                why = "it finds the top segment less often than a rule with no model"
            case "same label":
                why = f"its labels are not shown to match on {share(labels.bar)} of the prompts"
            case "missing values":
                why = f"only {share(candidate.coverage)} of the cases have values, and the outcome "
                why += "hangs on the other prompts"
            case "silent prompts":
                why = f"the replies of {target} change on only {share(candidate.known)} of the "
                why += "prompts, and show nothing of the rest"
            case "few subsets":
                why = "the subsets are too few to give the attributions of these prompts"
            case "sign":
                why = "these prompts leave open whether it is inverted"
            case "margin":
                why = "the whole audit shares one chance of error, which takes more prompts"
            case _ if candidate.outcome == "undecided":
                return "undecided", "it is too near the bar for so few prompts"
            case _:
                return "below_bar", f"its {self.statistic} is below the bar"
        return str(candidate.held_back).replace(" ", "_"), why

    def next_step(self, candidate: Candidate) -> str:
        """After one that does not qualify."""
        directly, remedy = _ASK_DIRECTLY.format(target=self._target), "Try a larger candidate"
        if more := candidate.more_prompts:
            remedy = f"Add {more:,} rows"
            if (for_a_yes := FEWEST_TO_QUALIFY - candidate.prompts) > more:
                remedy += f", or {for_a_yes:,} to allow a yes"
            remedy += " (only the new ones are scored)"
        elif self.level.ceiling < self.level.bar:
            remedy = f"Set a bar below {written(self.level.ceiling)}"
        elif candidate.outcome == "undecided":
            if not known(candidate.beyond.value):
                remedy = "Use rows that differ more, or a finer ablation.unit"
            remedy = _REMEDIES.get(candidate.held_back or "", remedy)
        return f"{remedy}; or {directly}."

    @property
    def unmeasured(self) -> dict[str | None, list[str]]:
        """The candidates that have no fidelity, by the reason."""
        by_reason: dict[str | None, list[str]] = {}
        for candidate in self.level.with_outcome("not measured"):
            by_reason.setdefault(reason_for(candidate), []).append(self._names[candidate.name])
        return by_reason

    def grid(self, deciding: bool = False) -> Grid:
        """The measured candidates' figures: all, or the `deciding`, which fit a paper's page."""
        level, lines = self.level, []
        for candidate in level.measured:
            outcome = candidate.outcome + (", inverted" if candidate.inverted else "")
            gauge = candidate.value, candidate.lo, candidate.hi, level.bar
            figure = estimate(*gauge[:3], bar=level.bar)
            lines.append(
                {
                    "Candidate": self._names[candidate.name],
                    "Outcome": Cell(outcome, candidate.held_back or "", candidate.outcome),
                    f"{self.statistic.capitalize()} [95% interval]": Cell(
                        figure.text, figure.aside, candidate.outcome, gauge=gauge
                    ),
                    **cells(candidate, level, deciding),
                }
            )
        title = f"{level.name}, for {self._target}" if deciding else self._compared
        title = f"{title[0].upper()}{title[1:]}, with a bar of {level.bar:g}"
        return make_grid(title, lines, texts=2)

    def weakest_group(self, candidate: Candidate) -> Iterator[Note]:
        """Where a candidate that qualifies as a whole fails."""
        failed = [
            (grouping, group, decision)
            for grouping in self._verdict.groupings
            if grouping.level is self.level and candidate.outcome == "qualifies"
            for group, decision in grouping.decisions[candidate.name].items()
            # The surer thirds can be so narrow that a low r² there says nothing of the candidate.
            if decision.outcome == "fails"
            and (grouping.source != "confidence" or group == THIRDS[0])
        ]
        if not failed:
            return
        grouping, group, weakest = min(failed, key=lambda x: copysign(x[2].value, x[2].r))
        where = f"Where {grouping_name(grouping, self._verdict)} is {quoted(group)}"
        if grouping.source == "confidence":
            where = f"On the third of the prompts where {self._target} is least sure"
        name = self._names[candidate.name]
        drop = f"{written(candidate.value)} to {written(weakest.value)}"
        if weakest.inverted:
            yield Note("inverted_group", f"{where}, {name} is inverted.")
        else:
            yield Note("weak_group", f"{where}, the {self.statistic} of {name} drops from {drop}.")


def _fidelity(title: str, figure: Estimate, bar: float) -> Figure:
    value, lo, hi = with_interval(*figure[:3], bar=bar)
    return Figure(title, value, f"{lo} to {hi}" if lo else "", f"needs {bar:g}")


def _share(title: str, part: Estimate, beside: str) -> Figure:
    return Figure(title, share(part.value), f"{share(part.lo)} to {share(part.hi)}", beside)
