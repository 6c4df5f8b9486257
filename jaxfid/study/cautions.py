"""What a model's own scores say against taking its figures at face value."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from jaxfid.config.settings import TaskSettings
from jaxfid.core import Readout
from jaxfid.core.errors import counted, listed
from jaxfid.signals.labels import UNREAD_LOG_PROBS
from jaxfid.signals.paths import UNSETTLED
from jaxfid.signals.residual import PROJECTION
from jaxfid.store.parts import Records
from jaxfid.study import saturation
from jaxfid.study.contrast import chooser
from jaxfid.study.responses import SENTENCE_LOG_PROBS
from jaxfid.study.sampling import Sampling
from jaxfid.study.scores import ModelScores
from jaxfid.study.study import Study

_LOW_LABEL_MASS = 0.1
#: In nats of log-odds.
_MUCH = 0.25
_LOW_EXPLAINED, _FEWEST_SEGMENTS = 0.5, 10
POOR_FIT = 0.5


def cautions(scores: ModelScores, records: Records, readout: Readout) -> list[str]:
    if not readout.labels:
        return []
    if readout.options:
        return [] if scores.scored_options_whole else _low_mass(scores, records)
    return [*_low_mass(scores, records), *_unread_spellings(scores), *_weak_direction(scores)]


def never_listed(scores: ModelScores, task: TaskSettings) -> list[str]:
    """These readouts go on without a label, so one that cannot be listed would go unnoticed."""
    if task.readout not in ("choice", "expected") or task.options or scores.has(UNSETTLED):
        return []
    seen = np.isfinite(scores.prediction()).any(0)
    unseen = [label for label, known in zip(task.labels, seen, strict=True) if not known]
    if not unseen or not seen.any():
        return []
    return [
        f"it listed {listed(unseen)} for no prompt, which counts as a probability of 0; if such a "
        "label is several tokens, set api.readout=path or name its first in task.stems"
    ]


def unlisted_options(scores: ModelScores, records: Records, rows: Sequence[int | str]) -> list[str]:
    """`rows` names each of the records, of which the prompts come first."""
    if (offered := scores.contrast.offered) is None:
        return []
    answered = records.status[: len(offered)] == "ok"
    unlisted = answered & (np.isnan(scores.prediction()) & offered).any(1)
    if not unlisted.any():
        return []

    note = f"it did not list every option in {_rows(rows, unlisted)}"
    if (unknown := unlisted & np.isnan(scores.choice)).any():
        note += f". In {_rows(rows, unknown)}, such an option may be its likeliest, "
        note += "so `chosen` is null"
    return [
        f"{note}. An option of several tokens is never listed; api.continuation scores it whole, "
        "on a server that can, and api.readout=sample counts it on any"
    ]


def notes_on_method(study: Study, target: str | None) -> list[str]:
    return [*descriptions(study, target), *_doubts(study)]


def descriptions(study: Study, target: str | None) -> list[str]:
    """The notes that only say what was done, and are no cause for a warning."""
    notes = []
    if study.task.readout == "choice" and len(study.models) > 1:
        notes.append(
            "Every model is read on the same label: the likeliest for "
            f"{chooser(list(study.models), target)} on the unedited prompt. Fidelity leaves out "
            "what that label alone explains."
        )
    if study.fitted:
        notes += [
            f"{name}: the fit to the subsets has a held-out R² of {fit:.2f} (median)."
            for name, fit in study.overview["fit"].dropna().items()
        ]
        if any(scores.ran_here for scores in study.models.values()):
            notes.append(
                "Subsets delete no segment alone, so a segment's attention and internal change "
                "are null. ablation.method=leave_one_out measures them."
            )
    sampling = Sampling(study)
    if target not in study.models:  # An audit's verdict says this itself.
        notes += [" ".join(saturation.sentences(sampling, name)) for name in sampling.names]
    return notes


def _doubts(study: Study) -> list[str]:
    notes = _repeated_checkpoints(study)
    if study.task.has_response:
        notes += [
            f"{name}: it gives no value for single tokens, so the response's sentences have no "
            "attributions of their own, and models are compared on whole responses."
            for name, scores in study.models.items()
            if not scores.has(SENTENCE_LOG_PROBS)
        ]
    if study.fitted:
        scored = {name: scores for name, scores in study.models.items() if not scores.sampled}
        notes += [f"{name}: {note}." for name in scored for note in _on_fit(study, name)]
        notes += [
            f"{name}: {scores.unscored_variants:,} of the {len(scores.owner):,} subsets have no "
            "value, as when a label is not listed, and the fit rests on the others."
            for name, scores in scored.items()
            if scores.unscored_variants
        ]
    return notes


def _repeated_checkpoints(study: Study) -> list[str]:
    """Many of pythia-2.8b's published revisions hold the last step's weights."""
    alike: dict[tuple[str, bytes], list[str]] = {}
    for name, scores in study.models.items():
        if "step" in scores.info.details and scores.ran_here and np.isfinite(scores.log_odds).any():
            key = scores.info.details["series"], scores.log_odds.tobytes()
            alike.setdefault(key, []).append(name)
    return [
        f"The checkpoints {listed(names)} give the very same scores, so they probably hold the "
        "same weights. Check their files before you read a trend over steps."
        for names in alike.values()
        if len(names) > 1
    ]


def _on_fit(study: Study, name: str) -> list[str]:
    quality, notes = study.fit_quality(name), []
    names = [study.row_name(row) for row in study.answers]
    if np.isnan(quality).all():
        notes.append("the fit to the subsets could not be tested on any prompt")
    if (poor := quality < POOR_FIT).any():
        notes.append(
            f"do not trust its attributions in {_rows(names, poor)}, where the fit's held-out R² "
            f"is below {POOR_FIT}. Either the subsets are too few (ablation.subsets), or the "
            "segments' effects do not add up"
        )
    owners = study.owner[np.isnan(study.models[name].attribution)]
    if (partial := np.isin(range(len(names)), owners)).any():
        notes.append(
            f"in {_rows(names, partial)}, too few subsets that delete some segment have a value. "
            "It may be the main one, so `fit_r2` is null there"
        )
    return notes


def _rows(names: Sequence[int | str], chosen: Bool[np.ndarray, " prompts"]) -> str:
    own = [names[at] for at in np.flatnonzero(chosen).tolist()]
    return f"{counted(len(own), 'row')} ({listed(own)})"


def _unread_spellings(scores: ModelScores) -> list[str]:
    if not scores.has(UNREAD_LOG_PROBS):
        return []
    read = scores.prediction()
    with np.errstate(invalid="ignore"):
        gains = (np.logaddexp(read, scores.by_prompt(UNREAD_LOG_PROBS)) - read).max(1)
    gains = gains[np.isfinite(gains)]
    if not gains.size or np.median(gains) < _MUCH:
        return []
    return [
        "only spellings of one token are counted, and the others may move its log-odds by as much "
        f"as {np.median(gains):.2f} on a typical prompt; task.label_rule=whole counts them all"
    ]


def _weak_direction(scores: ModelScores) -> list[str]:
    if not scores.has(PROJECTION):
        return []
    both = np.stack([scores.change(PROJECTION)[:, 0], scores.attribution])
    both = both[:, np.isfinite(both).all(0)]
    if both.shape[1] < _FEWEST_SEGMENTS or not both.std(1).all():
        return []
    if (explained := max(np.corrcoef(both)[0, 1], 0) ** 2) >= _LOW_EXPLAINED:
        return []
    return [
        f"the readout direction explains only {explained:.0%} of the variance of its attributions, "
        "so alignment, the lens and direct logit attribution say little about them"
    ]


def _low_mass(scores: ModelScores, records: Records) -> list[str]:
    answered = np.flatnonzero(records.status[: len(scores.label_mass)] == "ok")
    mass = np.nan_to_num(scores.label_mass[answered])
    if not answered.size or np.median(mass) >= _LOW_LABEL_MASS:
        return []
    top_tokens = records.note[answered[np.argsort(mass)[len(mass) // 2]]]
    return [
        f"the labels hold only {np.median(mass):.2%} of the probability (median), so the model "
        "mostly means to say something else"
        + (f"; on a typical prompt its top tokens are {top_tokens}" if top_tokens else "")
    ]
