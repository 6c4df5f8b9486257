"""The steps of `make accelerator`.

Each finding is handed over as it is made, so a later failure does not lose it.
"""

import json
import os
import platform
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict
from functools import cached_property, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Float

from jaxfid.bench import baselines, timing, workloads
from jaxfid.bench.children import serve
from jaxfid.bench.synthetic import RandomScorer, shape_fields
from jaxfid.bench.timing import Passes, compare
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import EngineSettings, MeshSettings, Settings
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.engine.tree import Tokens
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.decoder import weights_of
from jaxfid.models.families.qwen import qwen2
from jaxfid.models.family import Fields
from jaxfid.runtime import devices
from jaxfid.scorers.local.targets import label_targets

Finding = dict[str, Any]

#: The largest difference in a logit or in log-odds that counts as parity, after two layers.
PARITY = {"float32": 1e-3, "split": 1e-3, "bfloat16": 0.05}
#: A kernel for float32 exists only on a TPU, so `auto` checks it where it would be used.
_PARITY_CASES = [
    ("split", "auto"),
    ("bfloat16", "kernel"),
    ("bfloat16", "blocks"),
    ("float32", "auto"),
]
_BASELINES = ("padded", "kv_reuse")
#: The arithmetic, the baselines, and how many passages, documents and rounds. `dtype=auto` splits
#: products where bfloat16 would change the results.
_TIMINGS = {
    "alone": ("bfloat16", (), 256, 8, 2),
    "split": ("split", (), 256, 8, 2),
    "baselines": ("bfloat16", _BASELINES, 64, 2, 1),
}
_PACKAGES = ("jax", "jaxlib", "flax", "tokenizers", "torch", "transformers")
_SHALLOW = shape_fields("qwen2.5-0.5b") | {"num_hidden_layers": 2, "vocab_size": 1024}
SMALL = _SHALLOW | {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
#: The baselines use one device, so jaxfid does too.
_ONE_DEVICE = MeshSettings(data=1)


class RandomQwen(RandomScorer):
    """Qwen2 with random weights, set up without transformers."""

    def __init__(self, name: str, fields: Fields, arithmetic: str, engine: EngineSettings) -> None:
        folder = tempfile.mkdtemp()
        Path(folder, "config.json").write_text(json.dumps(fields))
        dtype, no_store = "auto" if arithmetic == "split" else arithmetic, cast(Any, None)
        settings = Settings(dtype=dtype, mesh=_ONE_DEVICE, engine=engine)
        super().__init__(ModelSettings(folder, name), settings, no_store)
        self.fields, self.arithmetic = fields, arithmetic

    @cached_property
    def config(self) -> DecoderConfig:
        return qwen2({"hidden_act": "silu"} | self.fields)


def findings(step: str, size: str) -> Iterator[Finding | None]:
    """None follows the last."""
    (shape, _, kind), small = step.rpartition(" "), size == "small"
    if kind == "baselines":
        # JAX would take most of a GPU's memory at once, and leave the baselines too little.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    elif kind == "device":
        versions = {name: version(name) if find_spec(name) else None for name in _PACKAGES}
        yield {"python": platform.python_version(), **versions}
        yield {"backend": jax.default_backend(), "device": jax.devices()[0].device_kind}
    if jax.default_backend() == "cpu" and not small:
        sys.exit(
            "Error: JAX sees only a CPU. Install jaxfid's `cuda` or `tpu` extra, or name a Python "
            "that has it: make accelerator PYTHON=PATH."
        )
    if kind == "device":
        rates = _meter(small)("bfloat16", devices.make_mesh(_ONE_DEVICE))
        yield {"bfloat16_matmul_tflops": max(rates) / 1e12}
    elif kind == "parity":
        yield from _parity(small)
    elif kind == "baselines" and (absent := baselines.absent_packages(_BASELINES)):
        yield {"skipped": f"the baselines need {listed(absent)}"}
    elif kind == "baselines" and jax.default_backend() == "tpu":
        yield {"skipped": "the baselines do not run on a TPU"}
    else:
        yield from _timings(shape, kind, small)
    yield None


def _meter(small: bool) -> timing.RateMeter:
    seconds, sizes = (0.01, (128,)) if small else (0.25, ())
    return partial(timing.matmul_rates, seconds=seconds, sizes=sizes)


def _timings(shape: str, kind: str, small: bool) -> Iterator[Finding]:
    arithmetic, names, passages, documents, repeats = _TIMINGS[kind]
    if small:
        scorer = RandomQwen(shape, SMALL, arithmetic, EngineSettings(96))
        chosen = [workloads.documents("sentence", scorer, 1, 150)]
    else:
        scorer = RandomQwen(shape, shape_fields(shape), arithmetic, EngineSettings())
        chosen = [
            workloads.passages(passages),
            workloads.documents("document_2k", scorer, documents),
            workloads.responses(documents),
        ]
    if not names:
        scorer.prepare(chosen[0].jobs, chosen[0].readout)
        yield {"attention_choice": asdict(scorer.engine().attention_choice)}
    for line in compare(scorer, chosen, names, repeats, _meter(small)):
        yield {key: value for key, value in asdict(line).items() if value is not None}


def _parity(small: bool) -> Iterator[Finding]:
    """A prompt and its ablations over several chunks, against each of them by itself."""
    fields, tokens, chunk = (SMALL, 150, 96) if small else (_SHALLOW, 400, 512)
    cases = [("bfloat16", "blocks")] if small else _PARITY_CASES
    for number, (arithmetic, attention) in enumerate(cases):
        scorer = RandomQwen("parity", fields, arithmetic, EngineSettings(chunk, attention))
        case = {"arithmetic": arithmetic, "attention": attention}
        try:
            # A whole run compiles many more programs, so only the first case makes one.
            largest = largest_error(scorer, tokens, with_run=not number)
        except JaxfidError as error:  # The other cases may still work.
            yield case | {"error": str(error)}
        else:
            yield case | {"largest_difference": largest, "agrees": largest <= PARITY[arithmetic]}


def largest_error(scorer: RandomQwen, tokens: int, with_run: bool) -> float:
    """Over every logit of a prompt of `tokens` and its ablations, and over a run's log-odds."""
    workload = workloads.documents("parity", scorer, 1, tokens)
    (job,) = workload.jobs
    weights = {
        name: np.asarray(scorer.weight(name, weight), np.float32)
        for name, weight in weights_of(scorer.config).items()
    }
    with closing(scorer):
        ablations = scorer.ablate(job.prompt, job.edits)
        logits = np.stack([last_logits(scorer.fields, weights, ids) for ids in ablations.tokens])
        errors = ablations.logits - logits
        if with_run:
            (first,), (second,) = label_targets(scorer.encoder, workload.readout).sequences
            log_odds = workload.answers(Passes(scorer, workload).first()[1])
            errors = np.append(errors, log_odds - (logits[:, first] - logits[:, second]))
    return float(np.abs(errors).max())


def last_logits(
    fields: Mapping[str, Any], weights: Mapping[str, np.ndarray], tokens: Tokens
) -> Float[np.ndarray, " vocabulary"]:
    """Qwen2 in plain NumPy, for one sequence by itself, with none of the engine's code."""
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


if __name__ == "__main__":
    serve(findings)
