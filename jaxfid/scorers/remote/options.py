"""Each row's own options, where a server scores a given text: one call for each option."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxfid.core import Conversation, Job, Readout, Score
from jaxfid.signals.outputs import LOG_PROBS, PROMPT_TOKENS, REPEAT_LOG_PROBS
from jaxfid.signals.response import TOKEN_ENDS

#: What each option is scored as.
AS_RESPONSE = Readout(by_token=True)


def jobs_by_option(jobs: Sequence[Job]) -> list[Job]:
    return [
        Job(prompt, job.edits) for job in jobs for prompt in dict.fromkeys(_answered(job.prompt))
    ]


def gathered(
    scores: Generator[Score, None, None], readout: Readout
) -> Generator[Score, None, None]:
    """A variant's score, as soon as all its options have theirs."""
    waiting: defaultdict[str, dict[str | None, Score]] = defaultdict(dict)
    with closing(scores):
        for score in scores:
            prompt = score.prompt.with_completion(None)
            own = waiting[key := prompt.key(score.edit)]
            own[score.prompt.completion] = score
            if len(own) == len(set(prompt.options)):
                del waiting[key]
                yield _joined(prompt, [own[option] for option in prompt.options], readout)


def _answered(prompt: Conversation) -> Iterator[Conversation]:
    return map(prompt.with_completion, prompt.options)


def _joined(prompt: Conversation, parts: list[Score], readout: Readout) -> Score:
    """With one option missing, the others' shares would be wrong."""
    first = parts[0]
    if spoilt := [one for one in parts if one.status != "ok"]:
        worst = next((one for one in spoilt if one.status == "failed"), spoilt[0])
        return Score(prompt, first.edit, status=worst.status, note=worst.note)
    if len({one.served.version for one in parts if one.served}) > 1:
        note = "its options were scored by different versions; set api.update_version=true"
        return Score(prompt, first.edit, status="unanswered", note=note)
    values: dict[str, ArrayLike] = {}
    for name in (LOG_PROBS.name, REPEAT_LOG_PROBS.name):
        if name in first.values:
            values[name] = table = readout.empty_log_probs()
            totals = np.array([np.ravel(one.values[name])[0] for one in parts])
            table[: len(parts), 0] = _exclusive(totals, parts)
    if all(PROMPT_TOKENS.name in one.values for one in parts):
        # The longest request is the first that a server would cut.
        values[PROMPT_TOKENS.name] = np.max([one.values[PROMPT_TOKENS.name] for one in parts])
    return Score(prompt, first.edit, values, served=first.served)


def _exclusive(
    totals: Float[np.ndarray, " options"], parts: list[Score]
) -> Float[np.ndarray, " options"]:
    """As with a local model, an option whose tokens begin another gives up that share."""
    texts, taken = [one.prompt.completion or "" for one in parts], np.zeros(len(parts))
    for longer, part in enumerate(parts):
        starts = (texts[longer][:end] for end in np.ravel(part.values[TOKEN_ENDS.name])[::-1])
        if start := next((one for one in starts if one != texts[longer] and one in texts), None):
            shorter = texts.index(start)
            taken[shorter] += np.exp(totals[longer] - totals[shorter])
    return totals + np.log1p(-np.minimum(taken, 1 - 1e-7))
