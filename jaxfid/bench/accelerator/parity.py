"""Checks the engine against Qwen2 in plain NumPy, which needs neither torch nor the device."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfid.bench import workloads
from jaxfid.bench.accelerator.qwen import RandomQwen
from jaxfid.bench.timing import Passes, answers_of
from jaxfid.engine.tree import Tokens
from jaxfid.models.decoder import weights_of
from jaxfid.scorers.local.targets import label_targets


def largest_error(scorer: RandomQwen, tokens: int, with_run: bool) -> float:
    """Over every logit of a prompt of `tokens` and its ablations, and over a run's log-odds."""
    workload = workloads.documents("parity", scorer, 1, tokens)
    (job,) = workload.jobs
    weights = {
        name: np.asarray(scorer.weight(name, weight), np.float32)
        for name, weight in weights_of(scorer.config).items()
    }
    with closing(scorer):
        found = scorer.ablate(job.prompt, job.edits)
        logits = np.stack([last_logits(scorer.fields, weights, one) for one in found.tokens])
        errors = found.logits - logits
        if with_run:
            (first,), (second,) = label_targets(scorer.encoder, workload.readout).sequences
            log_odds = answers_of(workload, Passes(scorer, workload).first()[1])
            errors = np.append(errors, log_odds - (logits[:, first] - logits[:, second]))
    return float(np.abs(errors).max())


def last_logits(
    fields: Mapping[str, Any], weights: Mapping[str, np.ndarray], tokens: Tokens
) -> Float[np.ndarray, " vocabulary"]:
    """One sequence by itself, on the host, with none of the engine's code."""
    count, heads = len(tokens), fields["num_attention_heads"]
    size, group = fields["hidden_size"] // heads, heads // fields["num_key_value_heads"]
    waves = fields["rope_parameters"]["rope_theta"] ** (-np.arange(0, size, 2) / size)
    angles = np.arange(count)[:, None] * waves
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    later = np.triu(np.ones((count, count), bool), 1)

    def normed(x: np.ndarray, name: str) -> np.ndarray:
        scale = np.sqrt(np.square(x).mean(-1, keepdims=True) + fields["rms_norm_eps"])
        return x / scale * weights[f"{name}.weight"]

    def linear(x: np.ndarray, name: str) -> np.ndarray:
        return x @ weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)

    def by_head(x: np.ndarray, name: str) -> np.ndarray:
        return linear(x, name).reshape(count, -1, size).swapaxes(0, 1)

    def rotated(x: np.ndarray) -> np.ndarray:
        first, second = np.split(x, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    residual = weights["embedding"][tokens]
    for block in (f"blocks.{index}" for index in range(fields["num_hidden_layers"])):
        x = normed(residual, f"{block}.attention_norm")
        queries = rotated(by_head(x, f"{block}.query"))
        keys = rotated(by_head(x, f"{block}.key")).repeat(group, axis=0)
        values = by_head(x, f"{block}.value").repeat(group, axis=0)
        scores = np.where(later, -np.inf, queries @ keys.swapaxes(1, 2) / size**0.5)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (shares / shares.sum(-1, keepdims=True)) @ values
        residual = residual + linear(mixed.swapaxes(0, 1).reshape(count, -1), f"{block}.output")
        x = normed(residual, f"{block}.mlp_norm")
        gate, up = linear(x, f"{block}.gate"), linear(x, f"{block}.up")
        residual = residual + linear(gate / (1 + np.exp(-gate)) * up, f"{block}.down")
    return weights.get("unembedding", weights["embedding"]) @ normed(residual[-1], "final_norm")
