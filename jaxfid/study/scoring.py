"""Brings one scorer's cache up to date: its scores, its further signals, and the text it writes.

Only what is missing is computed. Hosts run a local model in step, so all of them go by what the
leader's store holds.
"""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import compress, islice, zip_longest
from typing import Any

import numpy as np
from jaxtyping import Bool
from tqdm.auto import tqdm

from jaxfid.core import (
    Conversation,
    Edit,
    Generated,
    Job,
    Readout,
    Score,
    Scorer,
    Signal,
    Variant,
    capabilities_of,
)
from jaxfid.core.errors import JaxfidError, counted, listed
from jaxfid.core.objective import traced_quantity
from jaxfid.core.scorer import cost_of
from jaxfid.runtime import devices
from jaxfid.scorers.plain_text import space_between
from jaxfid.signals.outputs import LABEL_COUNTS, LOG_PROBS
from jaxfid.store.replies import Replies
from jaxfid.store.store import ScoreCache
from jaxfid.study.names import escaped

log = logging.getLogger(__name__)

#: A model's replies lie in the cache of its scores of responses, which is named by its content.
WRITING = Readout(by_token=True)

_EARLY_SCORES = 40


def score_keys(jobs: Sequence[Job]) -> list[str]:
    return [job.prompt.key(edit) for job in jobs for edit in job.variants]


def agreed(scorer: Scorer, flags: Bool[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
    """The leader's flags, if every host runs this scorer."""
    return devices.leaders(flags) if capabilities_of(scorer).local else flags


def progress_bar(model: str, work: str, total: int, quiet: bool = False) -> tqdm:
    """Only the leader shows one. A log file gets a line every ten seconds."""
    return tqdm(
        total=total,
        desc=f"{escaped(model)}: {work}",
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left",
        mininterval=0.2 if sys.stderr.isatty() else 10,
        smoothing=0,
        disable=quiet or not devices.is_leader(),
    )


# Scores


def pending(scorer: Scorer, cache: ScoreCache, jobs: Sequence[Job], readout: Readout) -> list[Job]:
    """The jobs cut down to their missing edits. A prompt that is too long needs no edits."""
    if capabilities_of(scorer).reviews:
        return list(jobs)
    records = cache.read(score_keys(jobs), readout.extras)
    wanted = ~records.found | (records.status == "failed")
    states = np.stack([wanted, records.status == "too_long"], axis=1)
    flags, left = iter(agreed(scorer, states).tolist()), []
    for job in jobs:
        missing, too_long = zip(*islice(flags, len(job.variants)), strict=True)
        if any(missing) and not too_long[0]:
            edits = tuple(compress(job.edits, missing[1:]))
            left.append(Job(job.prompt, edits, resumed=not missing[0]))
    return left


def prepare(scorer: Scorer, cache: ScoreCache, jobs: Sequence[Job], readout: Readout) -> None:
    _require_readable(scorer, jobs, readout)
    if left := _jobs_to_run(scorer, cache, jobs, readout):
        scorer.prepare(as_given(scorer, left, readout), readout)


def fill(
    scorer: Scorer,
    cache: ScoreCache,
    jobs: Sequence[Job],
    readout: Readout,
    quiet: bool = False,
    fitted: bool = False,
) -> int:
    """Scores what is missing, and returns how many variants that was. With `fitted`, they are
    for a fit to subsets."""
    if not (left := _jobs_to_run(scorer, cache, jobs, readout)):
        return 0
    able, scored = capabilities_of(scorer), 0
    stored = cache.read(score_keys(left), readout.extras)
    replacing = bool((able.reviews and stored.found.any()) or (stored.status == "failed").any())
    # A second score of a prompt could change attributions that were read from the first.
    kept = {job.prompt for job in left if job.resumed}
    costs = [cost_of(job.prompt, edit) for job in left for edit in job.variants]
    bar = progress_bar(scorer.name, f"{len(costs):,} variants", sum(costs), quiet)
    with cache.writer(readout.extras, replacing) as save, bar:
        for score in _watched(scorer, _scores_as_asked(scorer, left, readout), readout):
            if fitted and LABEL_COUNTS.name in score.values:
                raise unfit_for_subsets(scorer.name)
            if not scored:
                cache.write_info(scorer.describe(readout))
                bar.reset()  # Loading the weights says nothing of the time left.
            if score.edit or score.prompt not in kept:
                save(score)
            bar.update(cost_of(score.prompt, score.edit))
            scored += 1
    cache.write_info(scorer.describe(readout))  # An API's description grows with its replies.
    if "residuals" in readout.extras and able.unembedding:
        cache.write_arrays("unembedding", able.unembedding())
    return scored


def unfit_for_subsets(model: str) -> JaxfidError:
    return JaxfidError(
        f"ablation.method=subsets needs log-probabilities, and {model} gives only text. Set "
        "ablation.method=leave_one_out or search."
    )


def _require_readable(scorer: Scorer, jobs: Sequence[Job], readout: Readout) -> None:
    """A scorer that reads `system` and `user` alone would silently lose the other turns."""
    able = capabilities_of(scorer)
    if readout.options and not able.options:
        raise JaxfidError(
            f"{scorer.name} does not score each row's own options. Make it read `options`, and "
            "give it Capabilities(options=True)."
        )
    if readout.event and readout.event.kind not in able.events:
        raise JaxfidError(
            f"{scorer.name} cannot score task.event={readout.event.kind}:..., which is read from "
            "sampled replies. Name a model behind an API, such as models=[gpt-5.2]. Or leave the "
            "event out, and jaxfid explain gives the sources of each sentence of a logged reply."
        )
    if readout.by_token and not able.responses:
        raise JaxfidError(
            f"{scorer.name} does not score a given response. Make it give `token_log_probs` and "
            "`token_ends` for the `completion`, and give it Capabilities(responses=True)."
        )
    if not (able.conversations or all(job.prompt.is_prompt for job in jobs)):
        raise JaxfidError(
            f"{scorer.name} reads one system message and one user message, and these prompts "
            "hold more. Make it read `messages`, and give it Capabilities(conversations=True)."
        )


def _jobs_to_run(
    scorer: Scorer, cache: ScoreCache, jobs: Sequence[Job], readout: Readout
) -> list[Job]:
    """What is pending; or one prompt again, if only the files beside the scores are lost."""
    if left := pending(scorer, cache, jobs, readout):
        return left
    sampled = "residuals" in readout.extras and capabilities_of(scorer).unembedding is not None
    lost = cache.read_info() is None or (sampled and cache.read_arrays("unembedding") is None)
    return [Job(job.prompt) for job in jobs[:1]] if agreed(scorer, np.array([lost]))[0] else []


def _watched(scorer: Scorer, scores: Iterator[Score], readout: Readout) -> Iterator[Score]:
    """Warns early, while little is spent, of a label that a model never lists."""
    # A place for an option is rightly empty in rows that have fewer.
    seen = np.full(len(readout.empty_log_probs()), readout.options)
    if capabilities_of(scorer).top_k:
        warning = (
            "%s has not listed %s in its first %d replies. If that label is several tokens, "
            "stop with Ctrl-C and name its start in task.stems, or set api.readout=path or sample."
        )
    else:
        warning = "%s has given no finite value for %s in its first %d scores."
    count = 0
    for score in scores:
        if count < _EARLY_SCORES and LOG_PROBS.name in score.values:
            count += 1
            seen |= np.isfinite(np.reshape(score.values[LOG_PROBS.name], (len(seen), -1))).any(1)
            if count == _EARLY_SCORES and (unseen := list(compress(readout.labels, ~seen))):
                log.warning(warning, scorer.name, listed(unseen), count)
        yield score


# Under `task.reply_field`, a local model is given its JSON reply up to the label. An API writes
# that start itself, so it is no part of a conversation or of its key in the store.


def started(prompt: Conversation, readout: Readout) -> Conversation:
    """A prefill that names the field already leads up to the label."""
    if readout.reply_field is None:
        return prompt
    reasoning = prompt.prefill[: prompt.reasoning_end]
    start = prompt.prefill[prompt.reasoning_end :]
    if json.dumps(readout.reply_field.rpartition(".")[2], ensure_ascii=False) in start:
        return prompt
    return prompt.with_prefill(start + space_between(start) + readout.reply_start, reasoning)


def as_given(scorer: Scorer, jobs: Sequence[Job], readout: Readout) -> Sequence[Job]:
    """The jobs as this scorer gets them."""
    if readout.reply_field is None or not capabilities_of(scorer).local:
        return jobs
    return [
        Job(started(job.prompt, readout), tuple(_keeping(edit, job.prompt) for edit in job.edits))
        for job in jobs
    ]


def _scores_as_asked(scorer: Scorer, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
    """Each under the conversation and the edit that it was asked for."""
    if (given := as_given(scorer, jobs, readout)) is jobs:
        return scorer.score(jobs, readout)
    asked = {
        sent.prompt.key(variant): (job.prompt, edit)
        for job, sent in zip(jobs, given, strict=True)
        for edit, variant in zip(job.variants, sent.variants, strict=True)
    }

    def as_asked(score: Score) -> Score:
        prompt, edit = asked[score.prompt.key(score.edit)]
        return replace(score, prompt=prompt, edit=edit)

    return map(as_asked, scorer.score(given, readout))


def _keeping(variant: Variant, prompt: Conversation) -> Variant:
    """Deleting the prefill's turn must leave the start of the JSON."""
    if isinstance(variant, tuple):
        return tuple(_keeping_in(edit, prompt) for edit in variant)
    return variant and _keeping_in(variant, prompt)


def _keeping_in(edit: Edit, prompt: Conversation) -> Edit:
    if edit.drops_turn and edit.turn == len(prompt.messages):
        return replace(edit, start=0, end=len(prompt.prefill), replacement="", drops_turn=False)
    return edit


# Signals that have a `measure` of their own


def measure(
    scorer: Scorer,
    cache: ScoreCache,
    jobs: Sequence[Job],
    readout: Readout,
    signals: Sequence[Signal],
) -> None:
    """Adds them to the variants that have a score, though a segment's needs only its prompt's.

    A prompt at a time, so that they can share a pass.
    """
    able = capabilities_of(scorer)
    parts = {
        signal: cache.parts_of(signal, readout)
        for signal in signals
        if signal.measure and (able.tracer if signal.needs == "engine" else able.internals)
    }
    if not parts:
        return
    keys = score_keys(jobs)
    flags = [cache.read(keys).status == "ok", *(part.read(keys).found for part in parts.values())]
    usable, *stored = (set(compress(keys, row)) for row in agreed(scorer, np.stack(flags)))
    wanted = {
        signal: (set(keys) if signal.on == "segment" else usable) - held
        for signal, held in zip(parts, stored, strict=True)
    }
    work = [dict(_unmeasured(job, wanted)) for job in jobs if job.prompt.key() in usable]
    if not (work := list(filter(None, work))):
        return
    traced = any(signal.needs == "engine" for signal in parts)
    tracer = able.tracer(readout, traced_quantity(readout)) if able.tracer and traced else None
    with ExitStack() as stack:
        save = {signal: stack.enter_context(part.writer(())) for signal, part in parts.items()}
        bar = progress_bar(scorer.name, f"signals of {counted(len(work), 'prompt')}", len(work))
        stack.enter_context(bar)
        for by_signal in work:
            for signal, job in by_signal.items():
                model: Any = tracer if signal.needs == "engine" else able.internals
                for score in _measured(signal, model, job, *as_given(scorer, [job], readout)):
                    save[signal](score)
            bar.update()


def _unmeasured(whole: Job, wanted: dict[Signal, set[str]]) -> Iterator[tuple[Signal, Job]]:
    prompt = whole.prompt
    for signal, keys in wanted.items():
        job = Job(prompt, tuple(edit for edit in whole.edits if prompt.key(edit) in keys))
        if not keys.isdisjoint(map(prompt.key, signal.variants_in(job))):
            yield signal, job


def _measured(signal: Signal, model: Any, job: Job, given: Job) -> list[Score]:
    assert signal.measure is not None
    variants, values = signal.variants_in(job), list(signal.measure(model, given))
    if len(values) != len(variants):
        raise JaxfidError(
            f"The signal {signal.name} must give {len(variants)} values for this prompt, "
            f"and gave {len(values)}."
        )
    pairs = zip(variants, values, strict=True)
    return [Score(job.prompt, variant, {signal.name: value}) for variant, value in pairs]


# Text that a model writes once, and that every later run reads from the store


def written_replies(
    scorer: Scorer, cache: ScoreCache, prompts: Sequence[Conversation], max_tokens: int
) -> list[Generated]:
    """Generates those that are missing. Every host gets the leader's."""
    texts, distinct = cache.generated(), list(dict.fromkeys(prompts))
    is_local = capabilities_of(scorer).local
    if is_local and devices.several_hosts():
        keys = [_reply_key(prompt, max_tokens) for prompt in distinct]
        devices.require_same([cache.folder.name, keys], "their models or their rows")
    # Two jobs that wrote at once could each keep a reply of its own.
    with texts.exclusively():
        replies = stored_replies(texts, distinct, max_tokens)
        wanted = devices.leaders(np.array([_is_wanted(scorer, reply) for reply in replies], bool))
        if wanted.any() and (is_local or devices.is_leader()):
            places = np.flatnonzero(wanted).tolist()
            written = _generate(scorer, texts, [distinct[at] for at in places], max_tokens)
            for at, reply in zip(places, written, strict=True):
                replies[at] = reply
    leaders = devices.leaders_value([reply and asdict(reply) for reply in replies])
    by_prompt = dict(zip(distinct, leaders, strict=True))
    return [Generated(**by_prompt[prompt]) for prompt in prompts]


def stored_replies(
    texts: Replies, prompts: Sequence[Conversation], max_tokens: int
) -> list[Generated | None]:
    def stored(prompt: Conversation) -> Generated | None:
        keys = (_reply_key(prompt, max_tokens, answered) for answered in (True, False))
        return next((Generated(**texts[key]) for key in keys if key in texts), None)

    return [stored(prompt) for prompt in prompts]


def _is_wanted(scorer: Scorer, stored: Generated | None) -> bool:
    """A scorer that reviews decides itself whether to ask again for what it once did not get."""
    if stored is None or stored.status == "failed":
        return True
    return stored.status != "ok" and capabilities_of(scorer).reviews


def _generate(
    scorer: Scorer, texts: Replies, prompts: Sequence[Conversation], max_tokens: int
) -> list[Generated]:
    generate = capabilities_of(scorer).generate
    if generate is None:
        raise JaxfidError(
            f"{scorer.name} cannot generate text. Name a local or an API model for that, or give "
            "the scorer Capabilities(generate=...)."
        )
    written: list[Generated] = []
    bar = progress_bar(scorer.name, f"writing {len(prompts):,} replies", len(prompts))
    with bar:
        for prompt, reply in zip_longest(prompts, generate(prompts, max_tokens)):
            if prompt is None or not (isinstance(reply, Generated) and isinstance(reply.text, str)):
                raise JaxfidError(
                    f"The `generate` of {scorer.name} must yield one jaxfid.Generated(text) for "
                    f"each of the {counted(len(prompts), 'conversation')}. Its reply number "
                    f"{len(written) + 1} was {reply!r:.60}."
                )
            texts[_reply_key(prompt, max_tokens, reply.status == "ok")] = asdict(reply)
            written.append(reply)
            bar.update()
    return written


def _reply_key(prompt: Conversation, max_tokens: int, answered: bool = True) -> str:
    """A log keeps a key's first entry, so a failure must not take the place of a later reply."""
    return f"{prompt.key()}:{max_tokens}" + ("" if answered else ":unanswered")
