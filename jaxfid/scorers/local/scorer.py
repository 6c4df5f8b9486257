"""Scores open weights with the token-tree engine."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.core import Capabilities, Job, ModelInfo, Note, Readout, Score, digest
from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.core.internals import Quantity, Tracer
from jaxfid.engine.tree import Tokens
from jaxfid.runtime import devices, host
from jaxfid.scorers.local.base import CheckpointScorer
from jaxfid.scorers.local.targets import TargetsOf

# JAX and Flax are imported only where there is work to do, so a finished run starts quickly.
if TYPE_CHECKING:
    from jax.sharding import Mesh

    from jaxfid.engine.engine import Engine
    from jaxfid.engine.placement import Placement
    from jaxfid.engine.sizing import Memory
    from jaxfid.models.architecture import DecoderConfig
    from jaxfid.models.decoder import Decoder
    from jaxfid.scorers.local.precision import Trial
    from jaxfid.store.store import Store

#: Of the free memory.
_MOST_FOR_WEIGHTS = 0.6
_BFLOAT16 = Note("bfloat16", "bfloat16 can erase small effects, which dtype=auto keeps")


class LocalScorer(CheckpointScorer):
    def __init__(self, model: ModelSettings, settings: Settings, store: "Store") -> None:
        super().__init__(model, model.dtype or settings.dtype or devices.default_dtype(), store)
        self.settings = settings
        #: The most tokens of a prompt and its reply that the engine is sized for.
        self.longest = 512
        #: By arithmetic. They share one decoder.
        self._engines: dict[str, Engine] = {}
        self._decoder: Decoder | None = None
        self._overflowed = False
        self._trials: dict[str, Trial | None] = {}

    @cached_property
    def mesh(self) -> "Mesh":
        return devices.make_mesh(self.settings.mesh)

    @cached_property
    def config(self) -> "DecoderConfig":
        from jaxfid.models.loading import load_config

        return load_config(self.checkpoint)

    @cached_property
    def arithmetic(self) -> str:
        """For everything but the scores that a trial has cleared for bfloat16."""
        if self.dtype != "auto":
            return self.dtype
        from jaxfid.scorers.local.precision import exact_arithmetic

        return exact_arithmetic()

    @cached_property
    def stored_dtype(self) -> str:
        from jaxfid.models.loading import stored_dtype

        return stored_dtype(self.checkpoint)

    @property
    def capabilities(self) -> Capabilities:
        return replace(super().capabilities, tracer=self.tracer)

    def check_tensors(self) -> None:
        """Matches the files to the config, from their headers alone."""
        from jaxfid.models.loading import check_tensors

        check_tensors(self.checkpoint, self.config)

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        self._fetch_weights()
        self.check_tensors()
        super().prepare(jobs, readout)
        lengths = list(zip(self.lengths(jobs), map(_reply_room, jobs), strict=True))
        fitting = [prompt + reply for prompt, reply in lengths if prompt <= self.config.context]
        self._overflowed |= len(fitting) < len(lengths)
        self._size_for(max([1, *fitting]))

    def memory(self) -> "Memory":
        """For the `longest` prompt. Refuses a model that does not fit."""
        from jaxfid.engine.sizing import plan_memory
        from jaxfid.models.sharding import weight_bytes

        free, held = devices.free_bytes(self.mesh), None
        if self._decoder is not None:
            held = self._decoder.ends.unembedding.dtype.name
            free += weight_bytes(self.config, held, self.mesh)
        stored = "bfloat16" if self.dtype == "bfloat16" else self.stored_dtype
        # Widening the weights at each use costs time, so it is done once where there is room.
        wide = weight_bytes(self.config, "float32", self.mesh)
        widened = self.arithmetic == "float32" and wide <= _MOST_FOR_WEIGHTS * free
        memory = plan_memory(
            self.config,
            held or ("float32" if widened else stored),
            self._placement(self.arithmetic),
            self.longest,
            free,
            self.settings.engine.chunk,
        )
        if (needed := memory.weights + memory.working) > free:
            narrower = "" if memory.dtype == "bfloat16" else "use dtype=bfloat16, "
            raise JaxfidError(
                f"{self.name} needs about {needed / 1e9:.1f} GB on each device with weights of "
                f"{memory.dtype}, and {free / 1e9:.1f} GB is free. You can {narrower}spread it "
                "over devices with mesh.model=N, or reach it through a server as openai:NAME."
            )
        return memory

    def load_decoder(self) -> "Decoder":
        from jaxfid.models.loading import load_decoder

        self._fetch_weights()
        return load_decoder(self.checkpoint, self.config, self.memory().dtype, self.mesh)

    def load(self) -> None:
        self.engine()

    def engine(self, arithmetic: str | None = None) -> "Engine":
        from jaxfid.engine.attention.choice import choose
        from jaxfid.engine.engine import Engine

        if (arithmetic := arithmetic or self.arithmetic) not in self._engines:
            devices.keep_compilations()
            self._fetch_weights()
            # The attention is tried out before any weights take the memory.
            geometry, on = self.memory().geometry, self._placement(arithmetic)
            chosen = choose(self.settings.engine.attention, self.config, geometry, self.longest, on)
            self._decoder = decoder = self._decoder or self.load_decoder()
            self._engines[arithmetic] = Engine(decoder, self.mesh, arithmetic, geometry, chosen)
            if on.platform == "cpu":
                host.keep_freed_memory()
        return self._engines[arithmetic]

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        from jaxfid.scorers.local.precision import trial_for

        def score_in(arithmetic: str, sample: Sequence[Job]) -> Iterator[Score]:
            return self.sweep(self.engine(arithmetic), sample, readout)

        with self._on_device():
            if self.dtype == "auto":
                # A trial speaks only for the signals that it saw.
                folder = self._trials_folder(readout) / digest(sorted(readout.extras))
                self._trials[readout.key] = trial_for(jobs, score_in, folder)
            yield from self.sweep(self.engine(self._arithmetic_for(readout)), jobs, readout)

    def sweep(self, engine: "Engine", jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        """One scoring pass, on the given engine."""
        from jaxfid.scorers.local.scoring_pass import ScoringPass

        return ScoringPass(engine, self.encoder, readout, self._seed).scores(jobs)

    def tracer(self, readout: Readout, quantity: Quantity) -> Tracer:
        """The last prompt's trace is kept, so that signals share its passes."""
        from jaxfid.scorers.local.tracing import PromptTrace

        device = self.config, self.running, cache(self._room_for_tapes)
        targets = TargetsOf(self.encoder, readout)
        return lru_cache(1)(partial(PromptTrace, *device, targets, quantity))

    @contextmanager
    def running(self, length: int) -> Iterator["Engine"]:
        """The engine, sized for `length` tokens. A failure on the device is named."""
        self._size_for(length)
        with self._on_device():
            yield self.engine()

    def unembedding_rows(
        self, tokens: Int[np.ndarray, " tokens"]
    ) -> Float[np.ndarray, "tokens width"]:
        from jaxfid.engine.readout import unembedding_rows

        engine = self.engine()
        return np.asarray(engine.call(unembedding_rows, engine.decoder.ends, tokens))

    def close(self) -> None:
        if self._decoder is not None:
            self._engines, self._decoder = {}, None
            host.release_memory()

    def _activations(self, sequences: list[Tokens]) -> Sequence[np.ndarray]:
        with self.running(max(map(len, sequences))) as engine:
            return engine([tokens.tolist() for tokens in sequences])

    def _greedy(
        self, prompts: Sequence[Tokens], limits: Sequence[int], ends: Collection[int]
    ) -> Iterator[list[int]]:
        from jaxfid.engine.generation import greedy

        with self._on_device():
            yield from greedy(self.engine(), prompts, limits, ends)

    def _describe_weights(self, readout: Readout) -> ModelInfo:
        from jaxfid.models.sharding import count_parameters

        config, arithmetic = self.config, self._arithmetic_for(readout)
        details: dict[str, Any] = {
            "architecture": config.family,
            "layers": len(config.layers),
            "arithmetic": arithmetic,
            "matmul_precision": "highest" if arithmetic == "float32" else "float32 accumulation",
            "device": self.mesh.local_devices[0].device_kind,
        }
        if engine := self._engines.get(arithmetic):
            details["attention"] = asdict(engine.attention_choice)
        if trial := self._trials.get(readout.key):
            details["bfloat16_trial"] = asdict(trial)
        if self.dtype == "auto" and arithmetic != "bfloat16":
            from jaxfid.scorers.local.precision import recorded

            if any(earlier.passed for earlier, _ in recorded(self._trials_folder(readout))):
                details["arithmetic"] += ", and bfloat16 where an earlier run's trial passed"
        notes = [_BFLOAT16] if self.dtype == "bfloat16" else []
        if self._overflowed and any(kind.rope and kind.rope.longest for kind in config.attentions):
            text = (
                f"beyond {config.context:,} tokens its LongRoPE changes, which the engine does not "
                "follow; give it as hf:ID to score longer prompts"
            )
            notes.append(Note("longrope_limit", text))
        return ModelInfo(
            family=config.family,
            open_weights=True,
            parameters=count_parameters(config),
            notes=(*notes, *config.caveats()),
            details=details,
        )

    def _size_for(self, length: int) -> None:
        """Refuses a length that does not fit. An engine that is loaded is never sized down."""
        before, length = self.longest, min(length, self.config.context)
        if self._decoder is not None and length <= before:
            return
        self.longest = length
        try:
            self.memory()
        except JaxfidError:
            self.longest = before
            raise
        self._engines = {}

    def _placement(self, arithmetic: str) -> "Placement":
        from jaxfid.engine.placement import Placement

        return Placement(self.mesh, arithmetic, self.mesh.local_devices[0].platform)

    def _room_for_tapes(self, size: int) -> int:
        """Half of the bytes that a gradient of `size` tokens leaves free. Refuses one too large."""
        from jaxfid.engine.gradients import working_bytes

        ways, platform = self.mesh.shape["model"], self.mesh.local_devices[0].platform
        needed = working_bytes(self.config, size, ways, platform)
        if needed > (free := devices.free_bytes(self.mesh)):
            raise JaxfidError(
                f"The gradients of {self.name} need about {needed / 1e9:.1f} GB beside its "
                f"weights for {size:,} tokens, and {free / 1e9:.1f} GB is free. Shorten the "
                "prompts, raise mesh.model, or take them out of signals."
            )
        return (free - needed) // 2

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        import jax

        try:
            yield
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            raise JaxfidError(
                f"{self.name} failed on the device: {first_line(error)} If memory ran out, lower "
                "engine.chunk or raise mesh.model. Otherwise try engine.attention=blocks."
            ) from None

    def _fetch_weights(self) -> None:
        if self.checkpoint.at_hand:
            return
        if not devices.several_hosts():
            self.memory()
        self.checkpoint.weight_files()
        for known_now in ("config", "stored_dtype"):  # The weights may untie the head.
            vars(self).pop(known_now, None)

    def _trials_folder(self, readout: Readout) -> Path:
        return self.store.scores(self.fingerprint(), readout).folder / "trials"

    def _arithmetic_for(self, readout: Readout) -> str:
        trial = self._trials.get(readout.key)
        return "bfloat16" if trial and trial.passed else self.arithmetic


def _reply_room(job: Job) -> int:
    """Roughly the tokens of the longest text that is scored after the prompt."""
    return max(map(len, [job.prompt.completion or "", *job.prompt.options])) // 3
