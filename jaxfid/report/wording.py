"""An audit in words that need no knowledge of the paper: one view for every page and the terminal.

Whatever limits an outcome is a `Note`, so that code can tell which it is.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxfid.auditing.breakdown import THIRDS
from jaxfid.auditing.decision import HOPELESS
from jaxfid.auditing.levels import Candidate, Gap, Level
from jaxfid.auditing.verdict import Caution, Verdict, answers_otherwise
from jaxfid.core import Note
from jaxfid.core.digits import share, with_interval, written
from jaxfid.report.grids import Grid, estimate, make_grid, percent
from jaxfid.report.sections import THIN_COVERAGE, Sections, grouping_name
from jaxfid.report.text import against, joined, known, number, quoted, span, with_verb
from jaxfid.signals.outputs import PRED, SOURCES, is_sampled
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.study.fidelity import Comparison
from jaxfid.study.versions import provenance

_LOW_COVERAGE, _NOTABLE_BASELINE = 0.95, 0.1
#: Within an interval wider than this, the truth may be far from the bar.
_WIDE = 0.2
_HELD_BACK = {
    "sign": "it is above the bar, but may be inverted",
    "early look": "it is clear of the bar, but not by the margin that an early look needs",
}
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
    "undecided": "it is undecided",
    "fails": "every measured candidate fails",
    "not measured": "it was not measured",
}
_GAPS = {
    Gap.NO_EDITS: "no part of the prompts was edited (ablation.unit=none)",
    Gap.ONLY_TEXT: "the target gives only text, and no attributions",
    Gap.NO_INTERNALS: "only the outputs can be seen, and no internals",
    Gap.SYSTEM_ONLY: "the released run edited only the system prompt",
}


@dataclass(frozen=True)
class Recommendation:
    """`model` is as typed. It and `level` are None where no candidate qualifies."""

    model: str | None
    level: str | None
    headline: str
    how_often: str | None
    caution: str | None

    def __str__(self) -> str:
        return " ".join(filter(None, (self.headline, self.how_often, self.caution)))


def reason_for(candidate: Candidate) -> str | None:
    """Why it was not measured."""
    return _GAPS[candidate.reason] if isinstance(candidate.reason, Gap) else candidate.reason


def swapped_labels(candidate: Candidate) -> str | None:
    return joined([" with ".join(map(quoted, group)) for group in candidate.swapped]) or None


class AuditView:
    """Models stand under their short names here."""

    def __init__(self, verdict: Verdict, comparison: Comparison) -> None:
        self.verdict, self.comparison, self.names = verdict, comparison, comparison.study.names
        self.target = self.names[verdict.target]
        self.leader = self.names[verdict.leader_name] if verdict.leader_name else None
        self.sections = Sections(verdict, comparison.study)
        self.levels = {
            name: LevelView(level, verdict, self.names, comparison.study.objective.unit)
            for name, level in verdict.levels.items()
        }

    def __str__(self) -> str:
        return "\n\n".join([str(self.recommendation), *self.paragraphs])

    @property
    def paragraphs(self) -> list[str]:
        """All but the recommendation."""
        sentences = self.sections.sentences

        def paragraph(*names: str) -> str:
            return " ".join(sentence for name in names for sentence in sentences.get(name, ()))

        paragraphs = [
            *(" ".join([level.answer, *level.details]) for level in self.levels.values()),
            *(paragraph("top"), paragraph("drivers"), paragraph("confusion", "accuracy")),
            *self.cautions,
            *(paragraph("change"), paragraph("stopping"), self.gate),
        ]
        return list(filter(None, paragraphs))

    @property
    def notes(self) -> list[Note]:
        """Every sentence that has a code."""
        sentences = [
            self.recommendation.caution,
            *(
                sentence
                for level in self.levels.values()
                for sentence in (level.answer, *level.details)
            ),
            *(sentence for section in self.sections.sentences.values() for sentence in section),
            *self.cautions,
        ]
        return [sentence for sentence in sentences if isinstance(sentence, Note)]

    @property
    def grids(self) -> list[Grid]:
        return [level.grid for level in self.levels.values() if level.level.measured]

    @property
    def outcome(self) -> str:
        """The recommendation's colour."""
        return self.verdict.leader.candidate.outcome if self.verdict.leader else "fails"

    @cached_property
    def cautions(self) -> list[Note]:
        """Those that bear on every level."""
        sampling = self.comparison.sampling
        return [
            *(self._caution(caution) for caution in self.verdict.cautions),
            *(Note("sampled", " ".join(sampling.sentences(name))) for name in sampling.names),
            *provenance(self.comparison.study),
        ]

    @property
    def gate(self) -> str | None:
        if (gate := self.verdict.gate) is None:
            return None
        met, unmet = [], []
        for level in gate.required:
            if passed := [
                self.names[candidate.name] for candidate in level.with_outcome("qualifies")
            ]:
                met.append(f"for {level.name} by {joined(passed)}")
            else:
                unmet.append(f"for {level.name} ({_UNMET[level.outcome]})")
        if unmet:
            return f"audit.require is not met {joined(unmet)}."
        return f"audit.require is met {'; '.join(met)}."

    @cached_property
    def recommendation(self) -> Recommendation:
        if self.verdict.leader is None:
            reason = reason_for(self.verdict.levels["prediction"].candidates[0])
            headline = f"No candidate could be compared with {self.target}: {reason}."
            return Recommendation(None, None, headline, None, None)
        level, leader = self.verdict.leader
        view = self.levels[level.name]
        if leader.outcome != "qualifies":
            return self._none_qualifies(view, leader)
        answers = self.verdict.levels["prediction"].candidate(leader.name)
        headline = _USES[level.name].format(candidate=self.leader, target=self.target)
        if answers.outcome == "qualifies":
            headline += "" if leader is answers else ", and to predict how it leans"
            headline += ", but not which label it gives" if answers_otherwise(answers) else ""
        headline += "." if leader.open_weights else ". Its weights are not known to be open."
        how_often = self._how_often(view, leader, answers)
        caution = next(self._limits(view, leader, answers))
        return Recommendation(leader.name, level.name, headline, how_often, caution)

    def _none_qualifies(self, view: "LevelView", leader: Candidate) -> Recommendation:
        target, levels, bar = self.target, self.verdict.levels.values(), view.level.bar
        headline = f"No candidate is a faithful surrogate for {target}."
        if leader.outcome == "undecided":
            headline = f"No candidate is shown to be a faithful surrogate for {target} yet."
        elif any(level.with_outcome("not measured") for level in levels):
            headline = f"No candidate is a faithful surrogate for {target} in what was measured."
        if leader.prompts < FEWEST_PROMPTS:
            needs = f"A verdict needs {FEWEST_PROMPTS} distinct, usable prompts."
            return Recommendation(None, None, headline, None, Note("few_prompts", needs))
        if leader.held_back == "same label":
            caution = view.held_by_labels(leader)
        elif leader.outcome == "undecided":
            why = _why_undecided(leader)
            caution = Note("undecided", f"It is too soon to rely on {self.leader}: {why}.")
        else:
            caution = Note(
                "unfaithful", f"Do not take what these candidates do for what {target} does."
            )
        nearest = (
            f"For {view.level.name}, {self.leader} comes nearest, with a {view.statistic} of "
            f"{against(leader.value, bar)} against a bar of {bar:g}."
        )
        upright = leader.r > 0 and not leader.inverted
        return Recommendation(None, None, headline, nearest if upright else None, caution)

    def _how_often(self, view: "LevelView", leader: Candidate, answers: Candidate) -> str:
        """`answers` is the leader at the level of prediction."""
        if leader.top.top1.prompts:
            return self.sections.how_often(view.level, leader.top)
        sentences, bar, same = [], view.level.bar, answers.same_label
        if leader is not answers or not same.prompts:
            value = against(leader.value, bar)
            sentences.append(f"Its {view.statistic} is {value}, over a bar of {bar:g}.")
        if same.prompts:
            sentences.append(
                f"It prefers the same label as {self.target} on {share(same.value)} of the prompts "
                f"({span(same)})."
            )
        return " ".join(sentences)

    def _limits(self, view: "LevelView", leader: Candidate, answers: Candidate) -> Iterator[Note]:
        """Of a leader that qualifies, the gravest first."""
        level, sections, target = view.level, self.sections, self.target
        if leader.coverage < THIN_COVERAGE:
            yield from view.gaps([leader])
        yield from sections.few_tops(leader.top)
        if answers.held_back == "same label":
            yield self.levels["prediction"].held_by_labels(answers)
        for match in leader.tops:
            if match.beats_baseline is False:
                yield sections.no_better(level, {leader.name: match})
        if leader.lo <= leader.baselines.fitted:
            yield from view.baselines([leader])
        if answers_otherwise(answers):
            same = share(answers.same_label.value)
            yield Note(
                "other_labels",
                f"Do not take answers from it: its label matches on only {same} of the prompts.",
            )
        pair = leader.name, self.verdict.target
        for code, models in self.verdict.cautions:
            if theirs := {name: models[name] for name in pair if name in models}:
                yield self._caution(Caution(code, theirs))
        if is_sampled(level.metric):
            yield Note(
                "only_where_it_varies",
                f"This holds only where the replies of {target} vary: text that moves it while it "
                "stays sure is unseen.",
            )
        edits = self.verdict.levels["attribution"].candidate(leader.name)
        if leader is answers and edits.measured:
            state = "is undecided" if edits.outcome == "undecided" else "fails"
            yield Note(
                "prediction_only",
                f"Do not use it to explain {target}: for attribution, it {state}.",
            )
        yield from view.weakest_group(leader)
        yield from (sections.without_dominant(top) for top in leader.tops[1:] if top.top1.prompts)
        yield from view.gaps([leader])
        scope = f"This holds for prompts like these, and for this version of {target}."
        yield Note("scope", scope, "info")

    def _caution(self, caution: Caution) -> Note:
        def with_values(form: str) -> str:
            return joined([f"{self.names[n]} ({v:{form}})" for n, v in caution.models.items()])

        match caution.code:
            case "low_label_mass":
                text = (
                    f"The labels hold less than half of the probability for "
                    f"{with_values('.1%')}, so the figures describe a preference among the labels, "
                    "and not what the model would say."
                )
            case "poor_fit":
                text = (
                    f"The fit to the subsets has a low held-out R² for {with_values('.2f')}, so "
                    "the attribution level compares noisy estimates. More ablation.subsets, or a "
                    "coarser unit, may help."
                )
            case "system_only":
                who = ", ".join(self.names[name] for name in caution.models)
                text = (
                    f"The released attributions of {who} are of the system prompt alone, so their "
                    "outcomes say nothing of the user's text."
                )
            case "groups_unknown":
                text = (
                    "audit.by was not applied: released scores have no columns without their data."
                )
        return Note(caution.code, text)


class LevelView:
    """`unit` is that of a model's value for a prompt."""

    def __init__(self, level: Level, verdict: Verdict, names: Mapping[str, str], unit: str) -> None:
        self.level, self._verdict, self._names = level, verdict, names
        self._target = names[verdict.target]
        self.question = _QUESTIONS[level.name].format(self._target)
        self.compared = f"{unit} against {unit}" if level.metric == PRED else level.metric.title
        # That of a target that gives only text must not be taken for the paper's.
        self.statistic = "sampled fidelity" if is_sampled(level.metric) else "fidelity"
        edits = "attributions" if level.metric == SOURCES else "edits"
        self._cases = "prompts" if level.metric.per_prompt else edits

    @property
    def answer(self) -> str:
        level, measured = self.level, self.level.measured
        claim, passed = _CLAIMS[level.name].format(self._target), level.with_outcome("qualifies")
        kind = "measured candidates" if len(measured) < len(level.candidates) else "candidates"
        if not measured:
            return f"{claim}: not measured, since {reason_for(level.candidates[0])}."
        if len(passed) > 3:
            answer = f"{len(passed)} of the {len(measured)} {kind} qualify"
        elif passed:
            answer = with_verb(self._named(passed), "qualifies", "qualify")
        elif level.with_outcome("undecided"):
            answer = "none qualifies yet: these prompts do not settle it"
        elif len(measured) == 1:
            answer = "none qualifies"
        else:
            answer = f"none of the {len(measured)} {kind} qualifies"
        if (coverage := measured[0].coverage) < THIN_COVERAGE:
            claim += f" (judged on as few as {share(coverage)} of the cases)"
            return Note("thin_coverage", f"{claim}, {answer}.")
        return f"{claim}, {answer}."

    @cached_property
    def details(self) -> list[str]:
        """What stands behind the answer, and what limits it."""
        if not (measured := self.level.measured):
            return []
        sentences = [
            *self._standing(measured),
            *self._inverted(measured),
            *(
                self.held_by_labels(candidate)
                for candidate in measured
                if candidate.held_back == "same label"
            ),
            *self._undecided(self.level.with_outcome("undecided")),
            *self.baselines(measured),
            *self._reservations(measured[0]),
            *self.gaps(measured),
        ]
        for reason, names in self.unmeasured.items():
            who = joined(names) if len(names) < 3 else f"{len(names)} candidates"
            sentences.append(Note("not_measured", f"Not measured for {who}: {reason}."))
        return sentences

    @property
    def unmeasured(self) -> dict[str | None, list[str]]:
        """The candidates that have no fidelity, by the reason."""
        by_reason: dict[str | None, list[str]] = {}
        for candidate in self.level.with_outcome("not measured"):
            by_reason.setdefault(reason_for(candidate), []).append(self._names[candidate.name])
        return by_reason

    @property
    def features(self) -> list[str]:
        """What the baselines were fitted from."""
        names = (name for candidate in self.level.measured for name in candidate.baselines.features)
        return list(dict.fromkeys(names))

    @property
    def ranked_on_fewer(self) -> list[Candidate]:
        """Those with a rival, if any two were ranked on fewer cases than one of them has."""
        ranked = [candidate for candidate in self.level.measured if candidate.rival]
        fewer = any(candidate.rival and candidate.rival.n != candidate.n for candidate in ranked)
        return ranked if fewer else []

    @property
    def grid(self) -> Grid:
        """The main statistics, few enough for a paper's page."""
        heading = f"{self.statistic.capitalize()} [95% interval]"
        lines = (
            {
                "Candidate": self._names[candidate.name],
                "Outcome": candidate.outcome + (", inverted" if candidate.inverted else ""),
                heading: estimate(candidate.value, candidate.lo, candidate.hi),
                "Fidelity with no model": estimate(candidate.baselines.fitted),
                "Same label": percent(candidate.same_label.value),
                "Same top": percent(candidate.top.top1.value),
                "Same top with no model": percent(candidate.top.top1_baseline),
                "n": number(candidate.n, ","),
            }
            for candidate in self.level.measured
        )
        return make_grid(f"{self.level.name.capitalize()}, for {self._target}", lines, texts=2)

    def held_by_labels(self, candidate: Candidate) -> Note:
        state = "fails" if candidate.outcome == "fails" else "is undecided"
        same, bar = candidate.same_label, self.level.same_label_bar or 0
        return Note(
            "held_by_labels",
            f"{self._names[candidate.name]} {state} by its labels: they match on "
            f"{share(same.value)} of the prompts ({span(same)}), against a bar of {100 * bar:g}%.",
        )

    def baselines(self, candidates: Sequence[Candidate]) -> Iterator[Note]:
        """For the first, and for any that qualifies without being clearly above its baseline."""
        best = candidates[0]
        passed = (candidate for candidate in candidates if candidate.outcome == "qualifies")
        trivial = [candidate for candidate in passed if candidate.lo <= candidate.baselines.fitted]
        candidate = max(trivial, key=lambda candidate: candidate.baselines.fitted, default=best)
        _, fitted, features, beyond = candidate.baselines
        if trivial or fitted >= max(candidate.value / 2, _NOTABLE_BASELINE):
            what = joined(features) if len(features) < 3 else "a fit to the text's surface"
            text = f"With no model at all, {what} alone can reach {written(fitted)}"
            if trivial:
                text += (
                    f"; {with_verb(self._named(trivial), 'is', 'are')} not clearly better than that"
                )
            yield Note("not_above_baseline" if trivial else "high_baseline", f"{text}.")
            if known(beyond.value):
                text = (
                    f"With that removed, {self._names[candidate.name]} has {written(beyond.value)}."
                )
                yield Note("beyond_baseline", text, "info")
        if self.level.statistic == "rv" and best.baselines.shuffled >= _NOTABLE_BASELINE:
            yield Note(
                "many_labels",
                "With so many labels for so few prompts, even shuffled values reach "
                f"{written(best.baselines.shuffled)}; the lower end of the interval allows for "
                "that.",
            )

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
        grouping, group, weakest = min(failed, key=lambda x: math.copysign(x[2].value, x[2].r))
        where = f"Where {grouping_name(grouping, self._verdict)} is {quoted(group)}"
        if grouping.source == "confidence":
            where = f"On the third of the prompts where {self._target} is least sure"
        name = self._names[candidate.name]
        drop = f"{written(candidate.value)} to {written(weakest.value)}"
        if weakest.inverted:
            yield Note("inverted_group", f"{where}, {name} is inverted.")
        else:
            yield Note("weak_group", f"{where}, the {self.statistic} of {name} drops from {drop}.")

    def gaps(self, candidates: Sequence[Candidate]) -> Iterator[Note]:
        """The first candidate's, or a qualifying one's if those are much larger."""
        passed = (candidate for candidate in candidates if candidate.outcome == "qualifies")
        thin = [candidate for candidate in passed if candidate.coverage < THIN_COVERAGE]
        candidate = min(thin, key=lambda candidate: candidate.coverage, default=candidates[0])
        if candidate.coverage < _LOW_COVERAGE:
            why = "a model gave no probability for some label"
            if is_sampled(self.level.metric):
                why = f"too few replies gave a label, or {why}"
            yield Note(
                "low_coverage",
                f"The figure for {self._names[candidate.name]} rests on "
                f"{share(candidate.coverage)} of the {self._cases}; on the rest, {why}.",
            )
        fragile = (
            candidate
            for candidate in candidates
            if candidate.bounded and candidate.bounded.outcome != candidate.outcome
        )
        if names := self._named(fragile):
            yield Note(
                "hangs_on_gaps",
                f"The outcome for {joined(names)} hangs on the missing values: a rough guess at "
                "them changes it.",
            )

    def _named(self, candidates: Iterable[Candidate]) -> list[str]:
        return [self._names[candidate.name] for candidate in candidates]

    def _standing(self, measured: Sequence[Candidate]) -> Iterator[str]:
        best = measured[0]
        ranked = [candidate for candidate in measured if candidate.rank]
        bar = self.level.bar
        if not best.r > 0 or best.inverted:
            if not all(candidate.inverted for candidate in measured):
                yield f"No candidate is seen to move with {self._target}."
            return
        leaders = _first_placed(ranked)
        if len(leaders) > 1:
            yield Note("tied", f"{joined(self._named(leaders))} are tied for first place.", "info")
        lead = " is the best, and" if len(ranked) > 1 and len(leaders) == 1 else ""
        value, lo, hi = with_interval(best.value, best.lo, best.hi, bar=bar)
        who, ends = self._names[best.name] + lead, f" (95% interval {lo} to {hi})" if lo else ""
        yield f"{who} has a {self.statistic} of {value}{ends}, against a bar of {bar:g}."
        if best.same_label.prompts:
            same = share(best.same_label.value)
            yield f"It prefers the same label as {self._target} on {same} of the prompts."
        yield from self._outranked(ranked)
        first = _first_placed(
            [candidate for candidate in ranked if candidate.open_weights and not candidate.inverted]
        )
        if first and not any(candidate.open_weights for candidate in leaders):
            who = with_verb(self._named(first), "ranks", "rank")
            reach = f"a {self.statistic} of" if len(first) == 1 else "up to"
            value = against(max(candidate.value for candidate in first), bar)
            yield f"Of those known to be open, {who} highest, with {reach} {value}."

    def _outranked(self, ranked: Sequence[Candidate]) -> Iterator[Note]:
        """Why a higher fidelity than the best's has a lower rank."""
        higher = [
            (candidate, candidate.rival)
            for candidate in ranked
            if candidate.rival and not candidate.inverted and candidate.r > 0
            if candidate.value > ranked[0].value
            and written(candidate.value) != written(ranked[0].value)
        ]
        if higher:
            candidate, rival = max(higher, key=lambda pair: pair[0].value)
            yield Note(
                "outranked",
                f"Ranks compare each two candidates on the {self._cases} that both have: "
                f"{self._names[candidate.name]} reaches {written(candidate.value)} on its own "
                f"{candidate.n:,}, but on the {rival.n:,} that it shares with "
                f"{self._names[rival.name]} it has {against(rival.value, rival.rival_value)} "
                f"against {against(rival.rival_value, rival.value)}.",
                "info",
            )

    def _inverted(self, measured: Sequence[Candidate]) -> Iterator[Note]:
        for candidate in measured:
            if labels := swapped_labels(candidate):
                name = self._names[candidate.name]
                yield Note("swapped", f"{name} swaps {labels}, which never qualifies.")
        if names := self._named(
            candidate for candidate in measured if candidate.inverted and not candidate.swapped
        ):
            who = with_verb(names, "moves", "move")
            yield Note("inverted", f"{who} opposite to {self._target}, which never qualifies.")

    def _undecided(self, undecided: Sequence[Candidate]) -> Iterator[Note]:
        if few := [candidate for candidate in undecided if candidate.prompts < FEWEST_PROMPTS]:
            more = max(candidate.more_prompts or 0 for candidate in few)
            yield Note(
                "few_prompts",
                f"A verdict needs {FEWEST_PROMPTS} distinct, usable prompts, and "
                f"{with_verb(self._named(few), 'has', 'have')} fewer: add at least {more:,}.",
            )
        for candidate in undecided:
            if candidate.prompts >= FEWEST_PROMPTS and candidate.held_back != "same label":
                why = _why_undecided(candidate)
                yield Note("undecided", f"{self._names[candidate.name]} is undecided: {why}.")

    def _reservations(self, best: Candidate) -> Iterator[Note]:
        if shifted := list(filter(answers_otherwise, self.level.with_outcome("qualifies"))):
            least = share(min(candidate.same_label.value for candidate in shifted))
            yield Note(
                "other_labels",
                f"Do not take answers from {joined(self._named(shifted))}: the leaning is alike, "
                f"but the label matches on as few as {least} of the prompts.",
            )
        yield from self.weakest_group(best)
        if self.level.ceiling < self.level.bar:
            yield Note(
                "noisy_target",
                f"{self._target} varies so much from call to call that even a perfect copy would "
                f"reach only about {written(self.level.ceiling)}.",
            )


def _first_placed(ranked: Sequence[Candidate]) -> list[Candidate]:
    """They come in the order of their ranks."""
    return [candidate for candidate in ranked if candidate.rank == ranked[0].rank]


def _why_undecided(candidate: Candidate) -> str:
    if candidate.held_back:
        return _HELD_BACK[candidate.held_back]
    if candidate.more_prompts:
        return f"about {candidate.more_prompts:,} more prompts would probably settle it"
    if candidate.hi - candidate.lo > _WIDE:
        return (
            "the estimate is near the bar, but its interval is too wide to say how many more "
            "prompts would settle it; four times as many would about halve the interval"
        )
    return f"it is so near the bar that even {HOPELESS} times the prompts may not settle it"
