"""What a study's scores say against taking its statistics at face value."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaxfid.core import SPELLINGS, ModelInfo, Note, Signal, label_totals
from jaxfid.core.errors import counted, listed
from jaxfid.scorers import counting
from jaxfid.signals import traced_among
from jaxfid.signals.gradients import CHANGE, GAP, INTEGRATED, STEPS
from jaxfid.signals.internals import PROJECTION
from jaxfid.signals.outputs import (
    FINISHED,
    LOG_PROBS,
    PRECEDED,
    SENTENCE_LOG_PROBS,
    UNREAD_LOG_PROBS,
    UNSETTLED,
)
from jaxfid.store.parts import Records
from jaxfid.study.sampling import Sampling
from jaxfid.study.scores import LabelCounts, ModelScores
from jaxfid.study.study import Study

#: What each of a model's records is called. Those of the prompts come first.
RowNames = Sequence[int | str]

_POOR_FIT = 0.5
_LOW_LABEL_MASS = 0.1
#: In nats of log-odds.
_MUCH = 0.25
_LOW_EXPLAINED, _FEWEST_SEGMENTS = 0.5, 10
#: A start that leads to its label less often than this is a poor stand-in for it.
_RELIABLE = 0.9
_NO_ENGINE = "only jaxfid's own engine gives gradients and patches, and transformers runs it"


# Of one model. `Note.about` makes sentences of these.


def unanswered(records: Records, rows: RowNames, info: ModelInfo) -> Iterator[Note]:
    by_cause: dict[tuple[str, str], list[int | str]] = {}
    for index in np.flatnonzero(records.found & (records.status != "ok")).tolist():
        by_cause.setdefault((records.status[index], records.note[index]), []).append(rows[index])
    for (status, reason), lost in sorted(by_cause.items(), key=lambda item: -len(item[1])):
        text = f"{len(lost):,} variants have no score ({reason}), in rows "
        text += listed(sorted(set(lost)))
        if status == "failed":
            text += ". The next run asks for them again"
        elif info.facts.kind == "api":
            text += ". api.retry_unanswered=true asks again for refused or unreadable replies"
        yield Note("no_score", text)


def model_notes(
    study: Study, scores: ModelScores, records: Records, rows: RowNames
) -> Iterator[Note]:
    if scores.sampled:
        yield from _unlabelled(scores.counts, records, rows, bool(study.task.event))
        return
    if study.objective.options:
        yield from _options(scores, records, rows)
    elif study.objective.labels:
        yield from _low_mass(scores, records)
        yield from _unread_spellings(scores)
        yield from _weak_direction(scores)
        yield from _never_listed(scores)
    yield from _paths(scores, study.task.reply_field)
    yield from _traces(study, scores)


def _unlabelled(
    counts: LabelCounts, records: Records, rows: RowNames, of_event: bool
) -> Iterator[Note]:
    """A record's note quotes one of its replies."""
    if not len(variants := np.flatnonzero(counts.unlabelled)):
        return
    quoted = pd.Series(records.note[variants]).value_counts()
    what = "were cut short before they showed the event" if of_event else "gave no label"
    advice = "" if of_event else f"{counting.ADVICE} "
    yield Note(
        "unlabelled_replies",
        f"{counts.unlabelled.sum():,} of its {counts.replies.sum():,} replies {what}, in rows "
        f"{listed(sorted({rows[at] for at in variants.tolist()}))}, such as "
        f"{'; '.join(quoted.index[:3])}. {advice}Raise api.reply_tokens if replies are cut short",
    )


def _options(scores: ModelScores, records: Records, rows: RowNames) -> Iterator[Note]:
    if not scores.scored_options_whole:
        yield from _low_mass(scores, records)
    totals = scores.prediction()
    incomplete = (np.isnan(totals) & np.asarray(scores.objective.offered)).any(1)
    if not (unlisted := incomplete & (records.status[: len(totals)] == "ok")).any():
        return
    text = f"it did not list every option in {_rows(rows, unlisted)}"
    if (unknown := unlisted & np.isnan(scores.choice)).any():
        text += f". In {_rows(rows, unknown)}, such an option may be its likeliest, "
        text += "so `chosen` is null"
    yield Note(
        "unlisted_options",
        f"{text}. An option of several tokens is never listed; api.continuation scores it whole, "
        "on a server that can, and api.readout=sample counts it on any",
    )


def _low_mass(scores: ModelScores, records: Records) -> Iterator[Note]:
    answered = np.flatnonzero(records.status[: len(scores.label_mass)] == "ok")
    mass = np.nan_to_num(scores.label_mass[answered])
    if answered.size and np.median(mass) < _LOW_LABEL_MASS:
        top_tokens = records.note[answered[np.argsort(mass)[len(mass) // 2]]]
        yield Note(
            "low_label_mass",
            f"the labels hold only {np.median(mass):.2%} of the probability (median), so the model "
            "mostly means to say something else"
            + (f"; on a typical prompt its top tokens are {top_tokens}" if top_tokens else ""),
        )


def _unread_spellings(scores: ModelScores) -> Iterator[Note]:
    if not scores.has(UNREAD_LOG_PROBS):
        return
    read = scores.prediction()
    with np.errstate(invalid="ignore"):
        gains = (np.logaddexp(read, scores.by_prompt(UNREAD_LOG_PROBS)) - read).max(1)
    gains = gains[np.isfinite(gains)]
    if gains.size and np.median(gains) >= _MUCH:
        yield Note(
            "unread_spellings",
            "only spellings of one token are counted, and the others may move its log-odds by as "
            f"much as {np.median(gains):.2f} on a typical prompt; task.label_rule=whole counts "
            "them all",
        )


def _weak_direction(scores: ModelScores) -> Iterator[Note]:
    if not scores.has(PROJECTION):
        return
    both = np.stack([scores.change(PROJECTION)[:, 0], scores.attribution])
    both = both[:, np.isfinite(both).all(0)]
    if both.shape[1] < _FEWEST_SEGMENTS or not both.std(1).all():
        return
    if (explained := max(np.corrcoef(both)[0, 1], 0) ** 2) < _LOW_EXPLAINED:
        yield Note(
            "weak_direction",
            f"the readout direction explains only {explained:.0%} of the variance of its "
            "attributions, so alignment, the lens and direct logit attribution say little about "
            "them",
        )


def _never_listed(scores: ModelScores) -> Iterator[Note]:
    """Where the objective goes on without a label, one that cannot be listed would go unnoticed."""
    if not scores.objective.skips_unlisted or scores.has(UNSETTLED):
        return
    seen = np.isfinite(scores.prediction()).any(0)
    if seen.any() and not seen.all():
        unseen = [scores.objective.labels[at] for at in np.flatnonzero(~seen).tolist()]
        yield Note(
            "never_listed",
            f"it listed {listed(unseen)} for no prompt, which counts as a probability of 0; if "
            "such a label is several tokens, set api.readout=path or name its first in task.stems",
        )


def _paths(scores: ModelScores, reply_field: str | None) -> Iterator[Note]:
    """What a reading along the reply's path left open, or took on trust."""
    if not scores.has(UNSETTLED):
        return
    objective, unsettled = scores.objective, scores.by_variant(UNSETTLED)[:, 0]
    if (open_ := unsettled > 0).any():
        log_probs = scores.by_variant(LOG_PROBS)[open_]
        missing = np.isnan(label_totals(log_probs.reshape(len(log_probs), -1, SPELLINGS))).mean(0)
        labels = [x for x, share in zip(objective.labels, missing, strict=False) if share >= 0.5]
        which = f"for {listed(labels)}" if labels and not objective.options else "for some label"
        remedy = "task.readout=choice needs fewer of them, and " if objective.pairwise else ""
        yield Note(
            "unsettled_labels",
            f"in {open_.sum():,} of {counted(int(np.isfinite(unsettled).sum()), 'variant')}, the "
            f"listed tokens settle no value {which}. Labels that start alike are told apart only "
            "where the reply itself starts so, which favours the rows that they are likely in; "
            f"{remedy}api.readout=sample counts every label. A word of several tokens counts by "
            "its first only if task.stems names that",
        )
    finished = scores.by_variant(FINISHED)
    if np.isfinite(finished).any() and (share := np.nanmean(finished)) < _RELIABLE:
        yield Note(
            "unfinished_labels",
            f"having begun a label, it finishes it with a probability of only {share:.2f} on "
            "average. Off the reply's path a start stands for its label, so those values are too "
            "high; api.readout=sample assumes no such thing",
        )
    if count := int((scores.by_variant(PRECEDED) > 0).sum()):
        yield Note(
            "text_before_label",
            f"in {counted(count, 'variant')}, it wrote something else before {reply_field!r}. "
            "The labels' values hold only after that one sampled text, which adds noise; have the "
            "field come first, or set api.readout=sample",
        )


# Gradients and patches.


def untraceable(info: ModelInfo, signals: Sequence[Signal]) -> dict[str, str]:
    """Why a model with weights lacks each of these signals."""
    foreign = info.facts.engine == "transformers"
    return {signal.name: _NO_ENGINE for signal in traced_among(signals) if foreign}


def given_by_none(signals: Sequence[Signal], models: Iterable[ModelScores]) -> list[Note]:
    asked = [signal.name for signal in traced_among(signals)]
    if not asked or any(scores.ran_here for scores in models):
        return []
    text = f"No model gives {listed(asked)}, for which jaxfid must run its weights."
    return [Note("signal_from_no_model", text)]


def integrated_paths(scores: ModelScores, segments: pd.DataFrame) -> Int[np.ndarray, " paths"]:
    """One segment from each path of integrated gradients."""
    lines = segments[["row", "role"]].reset_index(drop=True)
    return lines[np.isfinite(scores.signal(GAP))].drop_duplicates().index.to_numpy()


def _traces(study: Study, scores: ModelScores) -> Iterator[Note]:
    asked = traced_among(study.signals)
    if not (asked and scores.ran_here and len(study.segments)):
        return
    if foreign := untraceable(scores.info, asked):
        yield Note("untraceable", f"it has no {listed(list(foreign))}: {_NO_ENGINE}")
        return
    for signal in asked:
        known = np.isfinite(scores.by_segment(signal)).all(1)
        if lacking := (np.isfinite(scores.attribution) & ~known).sum():
            yield Note(
                "untraced_segments",
                f"{lacking:,} segments have no {signal.name}, since they have no token of their "
                "own, its value is not finite, or it is not in the store (command=run adds it)",
            )
    if scores.has(INTEGRATED) and len(first := integrated_paths(scores, study.segments)):
        gaps, changes, steps = (abs(scores.signal(s)[first]) for s in (GAP, CHANGE, STEPS))
        yield Note(
            "integration_gap",
            f"its integrated gradients miss the change that they should add up to by "
            f"{np.median(gaps):.2g} at the median and {gaps.max():.2g} at most, where the median "
            f"change is {np.median(changes):.2g}; they took {steps.mean():.0f} steps on average",
        )


# Of the whole study.


def method_notes(study: Study, target: str | None) -> Iterator[Note]:
    if study.objective.chosen is not None and len(study.models) > 1:
        yield Note(
            "same_label",
            f"Every model is read on the same label: the likeliest for {study.chooser(target)} on "
            "the unedited prompt. Fidelity leaves out what that label alone explains.",
            "info",
        )
    if study.fitted:
        yield from _subsets(study)
    if target not in study.models:  # An audit's verdict says this itself.
        sampling = Sampling(study)
        for name in sampling.names:
            yield Note("sampled_model", " ".join(sampling.sentences(name)), "info")
    yield from _repeated_checkpoints(study)
    for name, scores in study.models.items():
        if study.objective.by_sentence and not scores.has(SENTENCE_LOG_PROBS):
            yield Note(
                "no_token_values",
                "it gives no value for single tokens, so the response's sentences have no "
                "attributions of their own, and models are compared on whole responses",
            ).about(name)
        if study.fitted:
            yield from (note.about(name) for note in _poor_fits(study, name))


def _subsets(study: Study) -> Iterator[Note]:
    for name, fit in study.overview["fit"].dropna().items():
        text = f"the fit to the subsets has a held-out R² of {fit:.2f} (median)"
        yield Note("subset_fit", text, "info").about(str(name))
    if any(scores.ran_here for scores in study.models.values()):
        yield Note(
            "no_lone_deletions",
            "Subsets delete no segment alone, so a segment's attention and internal change "
            "are null. ablation.method=leave_one_out measures them.",
            "info",
        )


def _poor_fits(study: Study, name: str) -> Iterator[Note]:
    scores, quality = study.models[name], study.fit_quality(name)
    rows = [study.row_name(row) for row in study.answers]
    if np.isnan(quality).all():
        yield Note("untested_fit", "the fit to the subsets could not be tested on any prompt")
    if (poor := quality < _POOR_FIT).any():
        yield Note(
            "poor_fit",
            f"do not trust its attributions in {_rows(rows, poor)}, where the fit's held-out R² "
            f"is below {_POOR_FIT}. Either the subsets are too few (ablation.subsets), or the "
            "segments' effects do not add up",
        )
    if (partial := np.isin(range(len(rows)), study.owner[np.isnan(scores.attribution)])).any():
        yield Note(
            "partial_fit",
            f"in {_rows(rows, partial)}, too few subsets that delete some segment have a value. "
            "It may be the main one, so `fit_r2` is null there",
        )
    if unscored := scores.unscored_variants:
        yield Note(
            "unscored_subsets",
            f"{unscored:,} of the {len(scores.owner):,} subsets have no value, as when a label is "
            "not listed, and the fit rests on the others",
        )


def _repeated_checkpoints(study: Study) -> Iterator[Note]:
    """Many of pythia-2.8b's published revisions hold the last step's weights."""
    alike: dict[tuple[str | None, bytes], list[str]] = {}
    for name, scores in study.models.items():
        facts = scores.info.facts
        if facts.step is not None and scores.ran_here and np.isfinite(scores.log_odds).any():
            alike.setdefault((facts.series, scores.log_odds.tobytes()), []).append(name)
    for names in alike.values():
        if len(names) > 1:
            yield Note(
                "same_checkpoints",
                f"The checkpoints {listed(names)} give the very same scores, so they probably hold "
                "the same weights. Check their files before you read a trend over steps.",
            )


def _rows(names: RowNames, chosen: Bool[np.ndarray, " prompts"]) -> str:
    rows = [names[at] for at in np.flatnonzero(chosen).tolist()]
    return f"{counted(len(rows), 'row')} ({listed(rows)})"
