"""Takes one step of `make accelerator`.

Each finding is written as it is made, so a later failure does not lose it.
"""

import json
import math
import os
import platform
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict
from functools import cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Float

from jaxfid.bench import baselines, timing, workloads
from jaxfid.bench.accelerator import Step, steps
from jaxfid.bench.synthetic import RandomScorer, fields_of
from jaxfid.bench.timing import Passes, compare
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import EngineSettings, MeshSettings, Settings
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.engine.tree import Tokens
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.decoder import weights_of
from jaxfid.models.families.qwen import qwen2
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
_PACKAGES = ("jax", "jaxlib", "flax", "tokenizers", "torch", "transformers")
_SHALLOW = fields_of("qwen2.5-0.5b") | {"num_hidden_layers": 2, "vocab_size": 1024}
SMALL = _SHALLOW | {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
#: The baselines use one device, so jaxfid does too.
_ONE_DEVICE = MeshSettings(data=1)


class RandomQwen(RandomScorer):
    """Qwen2 with random weights, set up without transformers."""

    def __init__(self, name: str, fields: dict[str, Any], folder: Path, settings: Settings) -> None:
        (folder / "config.json").write_text(json.dumps(fields))
        no_store = cast(Any, None)
        super().__init__(ModelSettings(str(folder), name), settings, no_store)
        self.fields = fields

    @cached_property
    def config(self) -> DecoderConfig:
        return qwen2({"hidden_act": "silu"} | self.fields)


class Worker:
    def __init__(self, step: Step, small: bool, folder: Path) -> None:
        self.step, self.small, self.folder = step, small, folder
        seconds, sizes = (0.01, (128,)) if small else (0.25, ())
        self.meter = partial(timing.matmul_rates, seconds=seconds, sizes=sizes)

    def device(self) -> Iterator[Finding]:
        yield {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
        yield {"backend": jax.default_backend(), "device": jax.devices()[0].device_kind}
        self._require_accelerator()
        mesh = devices.make_mesh(_ONE_DEVICE)
        yield {"bfloat16_matmul_tflops": max(self.meter("bfloat16", mesh)) / 1e12}

    def parity(self) -> Iterator[Finding]:
        """A prompt and its ablations over several chunks, against each of them by itself."""
        fields, tokens, chunk = (SMALL, 150, 96) if self.small else (_SHALLOW, 400, 512)
        cases = [("bfloat16", "blocks")] if self.small else _PARITY_CASES
        for number, (arithmetic, attention) in enumerate(cases):
            scorer = self._scorer("parity", fields, arithmetic, EngineSettings(chunk, attention))
            case = {"arithmetic": arithmetic, "attention": attention}
            try:
                # A whole run compiles many more programs, so only the first case makes one.
                largest = largest_error(scorer, tokens, with_run=not number)
            except JaxfidError as error:  # The other cases may still work.
                yield case | {"error": str(error)}
            else:
                agrees = largest <= PARITY[arithmetic]
                yield case | {"largest_difference": largest, "agrees": agrees}

    def alone(self) -> Iterator[Finding]:
        return self._timed(passages=256, documents=8, names=(), repeats=2)

    #: What `dtype=auto` does where bfloat16 would change the results.
    split = alone

    def baselines(self) -> Iterator[Finding]:
        if absent := baselines.absent_packages(_BASELINES):
            yield {"skipped": f"the baselines need {listed(absent)}"}
            return
        # JAX would take most of a GPU's memory at once, and leave the baselines too little.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if jax.default_backend() == "tpu":
            yield {"skipped": "the baselines do not run on a TPU"}
            return
        yield from self._timed(passages=64, documents=2, names=_BASELINES, repeats=1)

    def _timed(
        self, passages: int, documents: int, names: tuple[str, ...], repeats: int
    ) -> Iterator[Finding]:
        shape, arithmetic = (
            str(self.step.shape),
            "split" if self.step.kind == "split" else "bfloat16",
        )
        if self.small:
            scorer = self._scorer(shape, SMALL, arithmetic, EngineSettings(96))
            chosen = [workloads.documents("sentence", scorer, 1, 150)]
        else:
            scorer = self._scorer(shape, fields_of(shape), arithmetic, EngineSettings())
            chosen = [
                workloads.passages(passages),
                workloads.documents("document_2k", scorer, documents),
                workloads.responses(documents),
            ]
        if not names:
            scorer.prepare(chosen[0].jobs, chosen[0].readout)
            yield {"attention_choice": asdict(scorer.engine().attention_choice)}
        for line in compare(scorer, chosen, names, repeats, self.meter):
            yield {key: value for key, value in asdict(line).items() if value is not None}

    def _scorer(
        self, name: str, fields: dict[str, Any], arithmetic: str, engine: EngineSettings
    ) -> RandomQwen:
        self._require_accelerator()
        dtype = "auto" if arithmetic == "split" else arithmetic
        settings = Settings(dtype=dtype, mesh=_ONE_DEVICE, engine=engine)
        scorer = RandomQwen(name, fields, self.folder, settings)
        scorer.arithmetic = arithmetic
        return scorer

    def _require_accelerator(self) -> None:
        if jax.default_backend() == "cpu" and not self.small:
            raise JaxfidError(
                "JAX sees only a CPU. Install jaxfid's `cuda` or `tpu` extra, or name a Python "
                "that has it: make accelerator PYTHON=PATH."
            )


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


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _short(value: Any) -> Any:
    """Four digits are plenty, and JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _short(item) for key, item in value.items()}
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return value


def main(name: str, findings: str, *flags: str) -> None:
    small = "--small" in flags
    (step,) = (step for step in steps(small) if step.name == name)
    with tempfile.TemporaryDirectory() as folder, Path(findings).open("a") as sink:
        try:
            for finding in getattr(Worker(step, small, Path(folder)), step.kind)():
                print(json.dumps(_short(finding)), file=sink, flush=True)
        except JaxfidError as error:
            sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
