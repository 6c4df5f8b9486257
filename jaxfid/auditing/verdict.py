"""An audit's whole result, which every table and page is made from."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxfid.auditing import breakdown
from jaxfid.auditing.breakdown import Accuracy, Case, Driver, Grouping
from jaxfid.auditing.change import Change, Record, change_since, make_record
from jaxfid.auditing.decision import OUTCOMES
from jaxfid.auditing.levels import Candidate, Level, LevelTest, levels
from jaxfid.auditing.stopping import Stopping
from jaxfid.auditing.top import TopSegments
from jaxfid.config.settings import Settings
from jaxfid.study.fidelity import Comparison
from jaxfid.study.notes import POOR_FIT
from jaxfid.study.study import Study

#: From the strongest claim to the weakest.
_CLAIMS = ("attribution", "cross-level", "prediction")
_LOW_MASS, _LOW_SAME_LABEL = 0.5, 0.75


class Leader(NamedTuple):
    """The candidate that is recommended for this level, or else comes nearest."""

    level: Level
    candidate: Candidate


class Caution(NamedTuple):
    """What limits every level. `models` are those that it is about, each with any value."""

    code: Literal["low_label_mass", "poor_fit", "system_only", "groups_unknown"]
    models: dict[str, float | None]


class Gate(NamedTuple):
    """`audit.require`: each of these levels needs a candidate that qualifies, not the same one."""

    required: list[Level]

    @property
    def passed(self) -> bool:
        return all(level.outcome == "qualifies" for level in self.required)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Models are named as they were typed. What does not apply is empty or None."""

    target: str
    target_label_mass: float
    #: Prediction, attribution and cross-level, by name.
    levels: dict[str, Level]
    leader: Leader | None
    cautions: list[Caution]
    gate: Gate | None
    groupings: list[Grouping]
    #: The share of the prompts whose top segment is of the kind that dominates.
    dominant_share: float | None
    drivers: list[Driver]
    confusions: dict[str, Counter[tuple[str, str]]]
    accuracies: dict[str, Accuracy]
    #: Those of the target and the leader, on the prompts that both have.
    paired_accuracies: dict[str, Accuracy]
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
    stretch = stopping.stretch if stopping else 1
    results = {
        name: LevelTest(name, comparison, target, settings, stretch).result(top)
        for name in levels(settings)
    }
    prediction, attribution = results["prediction"], results["attribution"]
    leader, record = _leader(list(results.values())), make_record(top, list(results.values()))
    name = leader.candidate.name if leader else None
    cautions = list(
        _cautions(study, [*(candidate.name for candidate in prediction.candidates), target])
    )
    if audit.by and study.groups.empty:
        cautions.append(Caution("groups_unknown", {}))
    required = [results[level] for level in dict.fromkeys(audit.require)]
    return Verdict(
        target=target,
        target_label_mass=float(study.overview["label_mass"][target]),
        levels=results,
        leader=leader,
        cautions=cautions,
        gate=Gate(required) if required else None,
        groupings=breakdown.groupings(comparison, target, prediction, attribution),
        dominant_share=top.top_share(top.dominant) if top.dominant else None,
        drivers=breakdown.drivers(top, name),
        confusions=breakdown.confusions(study, target),
        accuracies=breakdown.accuracies(study, list(dict.fromkeys([target, *study.models]))),
        paired_accuracies=breakdown.accuracies(study, [target, name], shared=True) if name else {},
        worst=breakdown.disagreements(comparison, name, target, audit.examples) if name else [],
        record=record,
        change=change_since(earlier, record, study) if earlier else None,
        stopping=stopping,
    )


def answers_otherwise(candidate: Candidate) -> bool:
    """Whether it often gives another label than the target, however it leans."""
    return candidate.same_label.value < _LOW_SAME_LABEL


def _leader(results: Sequence[Level]) -> Leader | None:
    """An open model's strongest claim; or any other's; or else the one that comes nearest.

    Among those that qualify for a claim, one that does not beat the rule with no model goes last,
    and so does one that leans like the target and yet gives other labels.
    """

    def standing(leader: Leader) -> tuple[int, bool, int, bool]:
        level, candidate = leader
        passed = candidate.outcome == "qualifies"
        return (
            OUTCOMES.index(candidate.outcome),
            passed and not candidate.open_weights,
            _CLAIMS.index(level.name),
            passed and (candidate.top.beats_baseline is False or answers_otherwise(candidate)),
        )

    measured = (Leader(level, candidate) for level in results for candidate in level.measured)
    return min(measured, key=standing, default=None)


def _cautions(study: Study, models: Sequence[str]) -> Iterator[Caution]:
    masses, fits = study.overview["label_mass"], study.overview["fit"]
    labelled = [name for name in models if not study.models[name].scored_options_whole]
    low = {name: masses[name] for name in labelled if masses[name] < _LOW_MASS}
    if low and study.objective.labels:
        yield Caution("low_label_mass", low)
    if poor := {name: fits[name] for name in models if fits[name] < POOR_FIT}:
        yield Caution("poor_fit", poor)
    partial = [name for name in models if study.models[name].system_only]
    if partial and (study.segments["role"] == "system").any():
        yield Caution("system_only", dict.fromkeys(partial))
