"""Scores open weights with the token-tree engine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxfid import devices
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.errors import JaxfidError, first_line
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.records import (
    Ablations,
    Capabilities,
    Conversation,
    Generated,
    Job,
    ModelInfo,
    Readout,
    Score,
    Variant,
)
from jaxfid.records.tracing import Quantity, Tracer
from jaxfid.scorers.local import noise
from jaxfid.scorers.local.base import WeightsScorer
from jaxfid.scorers.local.fingerprint import METHOD, fingerprint_of, weights_hash
from jaxfid.scorers.local.tokens import PromptEncoder

# Flax is imported only where there is work to do, so a finished run starts quickly.
if TYPE_CHECKING:
    from jaxfid.engine.engine import Engine
    from jaxfid.engine.tree import Geometry
    from jaxfid.models.decoder import Decoder
    from jaxfid.store.store import Store


class LocalScorer(WeightsScorer):
    def __init__(self, model: ModelSettings, settings: Settings, store: "Store") -> None:
        self.name, self.model, self.settings, self.store = model.name, model, settings, store
        self.checkpoint = Checkpoint.of(model)
        self.dtype = model.dtype or settings.dtype or devices.default_dtype()
        self.mesh = devices.make_mesh(settings.mesh)
        #: The most tokens of a prompt and its reply that the engine is sized for.
        self.longest = 512
        self._engine: Engine | None = None
        self._overflowed = False
        self._noise: dict[str, dict[str, float]] = {}

    @cached_property
    def config(self) -> DecoderConfig:
        from jaxfid.models.loading import config_of

        return config_of(self.checkpoint)

    @cached_property
    def encoder(self) -> PromptEncoder:
        folder = self.checkpoint.tokenizer_folder
        return self._fitting(PromptEncoder(folder, self.name, self.model.template))

    @cached_property
    def weights_hash(self) -> str:
        self._fetch_weights()
        return weights_hash(self.checkpoint, self.store)

    @property
    def capabilities(self) -> Capabilities:
        return replace(super().capabilities, tracer=self.tracer)

    def fingerprint(self) -> str:
        self._fetch_weights()
        return fingerprint_of(self.checkpoint, self.store, self.model.template, self.dtype)

    def check_tensors(self) -> None:
        """Matches the files to the config, from their headers alone."""
        from jaxfid.models.loading import check_tensors

        check_tensors(self.checkpoint, self.config)

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        self._fetch_weights()
        self.check_tensors()
        self._check_labels(readout)
        lengths = list(zip(self.lengths(jobs), map(_reply_room, jobs), strict=True))
        fitting = [own + reply for own, reply in lengths if own <= self.config.context]
        self._overflowed |= len(fitting) < len(lengths)
        self._size_for(max(fitting, default=1))

    def geometry(self) -> "Geometry":
        """The chunk size for the `longest` prompt. Refuses a model that does not fit."""
        from jaxfid.engine.sizing import choose_geometry, geometry_of, working_bytes
        from jaxfid.models.sharding import weight_bytes

        shape = (self.config, self.dtype, self.mesh)
        platform, chunk = jax.default_backend(), self.settings.engine.chunk
        weights, free = weight_bytes(*shape), devices.free_bytes(self.mesh)
        if self._engine is not None:
            free += weights
        geometry = (
            geometry_of(chunk, platform, self.mesh)
            if chunk
            else choose_geometry(*shape, platform, self.longest, free - weights)
        )
        if (needed := weights + working_bytes(*shape, geometry, self.longest, platform)) > free:
            raise JaxfidError(
                f"{self.name} needs about {needed / 1e9:.1f} GB on each device in {self.dtype}, "
                f"and {free / 1e9:.1f} GB is free. Use dtype=bfloat16, spread it over devices "
                "with mesh.model=N, or reach it through a server as openai:NAME."
            )
        return geometry

    def load_decoder(self) -> "Decoder":
        from jaxfid.models.loading import load_decoder

        self._fetch_weights()
        return load_decoder(self.checkpoint, self.config, self.dtype, self.mesh)

    def load(self) -> None:
        self.engine()

    def engine(self) -> "Engine":
        if self._engine is None:
            devices.keep_compilations()
            self._engine = self._engine_for(None)
            devices.reuse_host_memory()
        return self._engine

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        with self._on_device():
            if self.dtype != "float32" and readout.key not in self._noise:
                self._noise[readout.key] = self._measure_noise(jobs, readout)
            yield from self.sweep(self.engine(), jobs, readout)

    def sweep(self, engine: "Engine", jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        from jaxfid.scorers.local.sweep import Sweep

        return Sweep(engine, self.encoder, readout, int(self.weights_hash[:8], 16)).scores(jobs)

    def ablate(self, prompt: Conversation, edits: Sequence[Variant]) -> Ablations:
        variants = (None, *edits)
        tokens = self.encoder.encode_many([prompt.edited(variant) for variant in variants])
        with self.running(max(map(len, tokens))) as engine:
            return Ablations(variants, tokens, *engine([one.tolist() for one in tokens]))

    def tracer(self, readout: Readout, quantity: Quantity) -> Tracer:
        from jaxfid.scorers.local import tracing

        return tracing.Tracer(self, readout, quantity)

    @contextmanager
    def running(self, length: int) -> Iterator["Engine"]:
        """The engine, sized for `length` tokens. A failure on the device is named."""
        self._size_for(length)
        with self._on_device():
            yield self.engine()

    def generate(self, prompts: Sequence[Conversation], max_tokens: int) -> Iterator[Generated]:
        from jaxfid.engine.generation import greedy
        from jaxfid.scorers.local.replies import end_tokens, greedy_replies

        context, ends = self.config.context, end_tokens(self.encoder, self.checkpoint.folder)
        with self._on_device():
            decode = partial(greedy, self.engine())
            yield from greedy_replies(decode, context, ends, self.encoder, prompts, max_tokens)

    def describe(self, readout: Readout) -> ModelInfo:
        from jaxfid.models.sharding import count_parameters

        read, notes = self._how_it_is_read(readout)
        notes += self.checkpoint.notes()
        details: dict[str, Any] = {
            "kind": "local",
            "method": METHOD,
            "id": self.model.id,
            **self.checkpoint.origins(),
            "architecture": self.config.family,
            "layers": len(self.config.layers),
            "dtype": self.dtype,
            "matmul_precision": "highest" if self.dtype == "float32" else "float32 accumulation",
            "device": jax.local_devices()[0].device_kind,
            **read,
        }
        if self._engine is not None:
            details["attention"] = asdict(self._engine.attention_choice)
        if measured := self._noise.get(readout.key):
            details["noise"] = measured
            notes.append(noise.note_on(measured, self.dtype))
        has_longrope = any(one.rope and one.rope.longest for one in self.config.attentions)
        if self._overflowed and has_longrope:
            notes.append(
                f"beyond {self.config.context:,} tokens its LongRoPE changes, which the engine "
                "does not follow; give it as hf:ID to score longer prompts"
            )
        if self.checkpoint.adapter and self.dtype != "float32":
            notes.append(
                f"its adapter is merged into weights of {self.dtype}, which round small changes "
                "away; dtype=float32 keeps them"
            )
        return ModelInfo(
            family=self.model.family or self.config.family,
            open_weights=self.model.open_weights is not False,
            parameters=count_parameters(self.config),
            instruct=not self.encoder.format.plain,
            notes=(*notes, *self.config.caveats),
            details=details,
        )

    def unembedding_rows(
        self, tokens: Int[np.ndarray, " tokens"]
    ) -> Float[np.ndarray, "tokens width"]:
        from jaxfid.engine.readout import unembedding_rows

        engine = self.engine()
        return np.asarray(engine.call(unembedding_rows, engine.decoder.ends, tokens))

    def close(self) -> None:
        if self._engine is not None:
            self._engine = None
            devices.release_host_memory()

    def _size_for(self, length: int) -> None:
        """Refuses a length that does not fit. An engine that is loaded is never sized down."""
        before, length = self.longest, min(length, self.config.context)
        if self._engine is not None and length <= before:
            return
        self.longest = length
        try:
            self.geometry()
        except JaxfidError:
            self.longest = before
            raise
        if self._engine is not None:
            self._engine = self._engine_for(self._engine.decoder)

    def _engine_for(self, decoder: "Decoder | None") -> "Engine":
        """The attention is tried out before any weights take the memory."""
        from jaxfid.engine.attention.choice import choose
        from jaxfid.engine.engine import Engine
        from jaxfid.engine.placement import Placement

        geometry, device = self.geometry(), Placement(self.mesh, self.dtype, jax.default_backend())
        setting = self.settings.engine.attention
        attention = choose(setting, self.config, geometry, self.longest, device)
        return Engine(decoder or self.load_decoder(), self.mesh, self.dtype, geometry, attention)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            raise JaxfidError(
                f"{self.name} failed on the device: {first_line(error)} If memory ran out, lower "
                "engine.chunk or raise mesh.model. Otherwise try engine.attention=blocks."
            ) from None

    def _fetch_weights(self) -> None:
        """Refuses a model that cannot fit before downloading it."""
        if self.checkpoint.at_hand:
            return
        if not devices.several_hosts():
            self.geometry()
        self.checkpoint.weight_files()
        vars(self).pop("config", None)  # The weights may untie the head.

    def _measure_noise(self, jobs: Sequence[Job], readout: Readout) -> dict[str, float]:
        """Scores a sample twice with the same weights, once in float32 arithmetic."""
        from jaxfid.engine.engine import Engine

        engine = self.engine()
        exact = Engine(engine.decoder, self.mesh, "float32", engine.geometry)
        work = (noise.sample_of(jobs), replace(readout, extras=frozenset()))
        return noise.between(self.sweep(engine, *work), self.sweep(exact, *work))


def _reply_room(job: Job) -> int:
    """Roughly the tokens of the longest text that is scored after the prompt."""
    return max(map(len, [job.prompt.completion or "", *job.prompt.options])) // 3
