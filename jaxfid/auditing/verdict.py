"""An audit's whole result, which every table and page is made from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxfid.auditing import breakdown
from jaxfid.auditing.breakdown import Accuracy, Case, Driver, Grouping
from jaxfid.auditing.change import Change, Record, change_since, make_record
from jaxfid.auditing.decision import OUTCOMES
from jaxfid.auditing.levels import Candidate, Level, level_tests
from jaxfid.auditing.stopping import Stopping
from jaxfid.auditing.top import TopSegments
from jaxfid.config.settings import Settings
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import Study

#: From the strongest claim to the weakest.
_CLAIMS = ("attribution", "cross-level", "prediction")
_LOW_MASS = 0.5


class Leader(NamedTuple):
    """The candidate that is recommended for this level, or else comes nearest."""

    level: Level
    candidate: Candidate


class Gate(NamedTuple):
    """`audit.require`: each of these levels needs a candidate that qualifies, not the same one."""

    required: list[Level]
    #: The served models that no longer give the replies that the outcomes rest on.
    changed: list[str]
    target: str

    def met_by(self, level: Level) -> list[str]:
        passed = () if self.target in self.changed else level.with_outcome("qualifies")
        return [candidate.name for candidate in passed if candidate.name not in self.changed]

    @property
    def passed(self) -> bool:
        return all(map(self.met_by, self.required))


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Models are named as they were typed. What does not apply is empty or None."""

    target: str
    #: Prediction, attribution and cross-level, by name.
    levels: dict[str, Level]
    leader: Leader | None
    #: The models whose labels hold little of the probability, and how much.
    low_label_mass: dict[str, float]
    #: Whether `audit.by` named columns that the scores came without.
    groups_unknown: bool
    gate: Gate | None
    groupings: list[Grouping]
    drivers: list[Driver]
    confusions: dict[str, Counter[tuple[str, str]]]
    accuracies: dict[str, Accuracy]
    #: The prompts on which the leader differs most.
    worst: list[Case]
    record: Record
    change: Change | None
    stopping: Stopping | None

    @property
    def leader_name(self) -> str | None:
        return self.leader.candidate.name if self.leader else None


def judge(
    comparison: Comparison,
    target: str,
    settings: Settings,
    stopping: Stopping | None = None,
    earlier: Record | None = None,
) -> Verdict:
    study, audit, top = comparison.study, settings.audit, TopSegments(comparison, target)
    tests = level_tests(comparison, target, settings, stopping.stretch if stopping else 1)
    results = {name: test.result(top) for name, test in tests.items()}
    prediction, attribution = results["prediction"], results["attribution"]
    leader, record = _leader(list(results.values())), make_record(top, list(results.values()))
    name = leader.candidate.name if leader else None
    required = [results[level] for level in dict.fromkeys(audit.require)]
    changed = [name for name, scores in study.models.items() if scores.info.facts.has_changed]
    return Verdict(
        target=target,
        levels=results,
        leader=leader,
        low_label_mass=_low_label_mass(study),
        groups_unknown=bool(audit.by) and study.groups.empty,
        gate=Gate(required, changed, target) if required else None,
        groupings=breakdown.groupings(comparison, target, prediction, attribution),
        drivers=breakdown.drivers(top, name),
        confusions=breakdown.confusions(study, target),
        accuracies=breakdown.accuracies(study, list(dict.fromkeys([target, *study.models]))),
        worst=breakdown.disagreements(comparison, name, target, audit.examples) if name else [],
        record=record,
        change=change_since(earlier, record, study) if earlier else None,
        stopping=stopping,
    )


def _leader(results: Sequence[Level]) -> Leader | None:
    """An open model's strongest claim; or any other's; or else the one that comes nearest.

    Of those that qualify for a claim, one that beats the rule on the top segment comes first, and
    then the highest fidelity beyond the baseline.
    """

    def standing(leader: Leader) -> tuple[object, ...]:
        level, candidate = leader
        outcome, claim = OUTCOMES.index(candidate.outcome), _CLAIMS.index(level.name)
        if candidate.outcome != "qualifies":
            return outcome, bool(candidate.labels.constant), claim
        behind = candidate.top.beats_baseline is False
        return outcome, not candidate.open_weights, claim, behind, -candidate.beyond.lo

    measured = (Leader(level, candidate) for level in results for candidate in level.measured)
    return min(measured, key=standing, default=None)


def _low_label_mass(study: Study) -> dict[str, float]:
    masses = study.overview["label_mass"]
    labelled = (name for name, scores in study.models.items() if not scores.scored_options_whole)
    low = {name: masses[name] for name in labelled if masses[name] < _LOW_MASS}
    return low if study.objective.labels else {}
