"""Models with known truth, for audits. The rows are generated, and mean nothing."""

import zlib

import numpy as np
from scipy.special import log_softmax

from jaxfid import FunctionScorer

LABELS = ["yes", "no"]


def normal(*key, size=None):
    return np.random.default_rng(zlib.crc32(repr(key).encode())).normal(size=size)


def rows(count, sentences=3):
    return [
        {
            "text": " ".join(f"Item {row} has part {part}." for part in range(sentences)),
            "kind": "odd" if row % 2 else "even",
            "size": row,
        }
        for row in range(count)
    ]


def logits(text, seed="target", labels=2):
    """A sum over sentences, so that each attribution is that sentence's own term."""
    parts = [part.strip() for part in text.split(".") if part.strip()]
    return sum((normal(seed, part, size=labels) for part in parts), np.zeros(labels))


def model(name, r2=1.0, labels=LABELS, change=lambda values, text: values):
    """Shares `r2` of its variation with the target, in log-odds and attributions alike."""

    def function(prompt):
        common, own = (logits(prompt.user, seed, len(labels)) for seed in ("target", name))
        values = change(r2**0.5 * common + (1 - r2) ** 0.5 * own, prompt.user)
        pairs = zip(labels, log_softmax(np.nan_to_num(values)), values, strict=True)
        return {label: log_prob for label, log_prob, value in pairs if np.isfinite(value)}

    return FunctionScorer(name, function)


def level(result, name):
    return result.verdict[result.verdict["level"] == name].set_index("candidate")
