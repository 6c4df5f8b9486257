"""How far arithmetic in a lower precision moves the log-odds."""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxfid.records import Job, Score, label_totals, log_odds_of
from jaxfid.signals.outputs import LOG_PROBS

_PROMPTS, _EDITS = 8, 4


def sample_of(jobs: Sequence[Job]) -> list[Job]:
    return [Job(job.prompt, job.edits[:_EDITS]) for job in jobs[:_PROMPTS]]


def between(rough: Iterable[Score], exact: Iterable[Score]) -> dict[str, float]:
    first, second = _log_odds(rough), _log_odds(exact)
    errors = np.array([first[key] - second[key] for key in first.keys() & second.keys()])
    if not errors.size:
        return {}
    rms = float(np.sqrt(np.square(errors).mean()))
    return {"n": len(errors), "rms": rms, "max": float(np.abs(errors).max())}


def note_on(noise: dict[str, float], dtype: str) -> str:
    return (
        f"{dtype} moved the log-odds of {noise['n']} sample variants by "
        f"{noise['rms']:.3f} (RMS) and at most {noise['max']:.3f} from float32 arithmetic"
    )


def _log_odds(scores: Iterable[Score]) -> dict[str, float]:
    return {
        score.prompt.key(score.edit): float(
            log_odds_of(label_totals(np.asarray(score.values[LOG_PROBS.name])))
        )
        for score in scores
        if score.status == "ok"
    }
