"""Scores open weights with the token-tree engine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, get_args

import jax
import numpy as np

from jaxfid import devices
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.errors import JaxfidError, first_line
from jaxfid.models.checkpoint import ORBAX_MARKER, Checkpoint
from jaxfid.models.config import DecoderConfig, read_config
from jaxfid.records import (
    Ablations,
    Capabilities,
    Conversation,
    Edit,
    Extra,
    Generated,
    Job,
    ModelInfo,
    Readout,
    Score,
    Variant,
    digest,
    label_totals,
    log_odds_of,
)
from jaxfid.scorers.local.fingerprint import METHOD, fingerprint_of, weights_hash
from jaxfid.scorers.local.targets import label_targets, wants_one_token
from jaxfid.scorers.local.tokens import PromptEncoder
from jaxfid.signals.outputs import LOG_PROBS
from jaxfid.store.atomic import read_json

# Flax is imported only where there is work to do, so a finished run starts quickly.
if TYPE_CHECKING:
    from jaxfid.engine.engine import Engine
    from jaxfid.engine.tree import Geometry
    from jaxfid.models.decoder import Decoder
    from jaxfid.store.store import Store

_NOISE_PROMPTS, _NOISE_EDITS = 8, 4
_UNEMBEDDING_ROWS = 8192


class LocalScorer:
    def __init__(self, model: ModelSettings, settings: Settings, store: "Store") -> None:
        self.name, self.model, self.settings, self.store = model.name, model, settings, store
        self.checkpoint = Checkpoint(model.id, model.revision)
        self.dtype = settings.dtype or devices.default_dtype()
        self.mesh = devices.make_mesh(settings.mesh)
        self.longest = 512
        self._engine: Engine | None = None
        self._noise: dict[str, dict[str, float]] = {}

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            conversations=True,
            options=True,
            responses=True,
            generate=self.generate,
            local=True,
            extras=frozenset(get_args(Extra)),
            internals=self,
            unembedding=self.unembedding_sample,
        )

    @cached_property
    def config(self) -> DecoderConfig:
        """As in transformers, a head that differs from the embedding is used, tied or not."""
        from jaxfid.models.safetensors_io import has_own_head

        checkpoint, config = self.checkpoint, read_config(self.checkpoint.folder)
        if checkpoint.is_orbax:
            marker = read_json(checkpoint.folder / ORBAX_MARKER) or {}
            return replace(config, tied=marker.get("tied", config.tied))
        if config.tied and checkpoint.at_hand and has_own_head(checkpoint.weight_files(), config):
            return replace(config, tied=False)
        return config

    @cached_property
    def encoder(self) -> PromptEncoder:
        encoder = PromptEncoder(self.checkpoint.folder, self.name, self.model.template)
        if len(encoder.backend.get_vocab(with_added_tokens=False)) > self.config.vocabulary:
            raise JaxfidError(
                f"The tokenizer of {self.name} has more tokens than its {self.config.vocabulary:,} "
                "embeddings. They are not from the same model."
            )
        return encoder

    @cached_property
    def weights_hash(self) -> str:
        self._fetch_weights()
        return weights_hash(self.checkpoint, self.store)

    def fingerprint(self) -> str:
        self._fetch_weights()
        return fingerprint_of(self.checkpoint, self.store, self.model.template, self.dtype)

    def check_tensors(self) -> None:
        """Matches the files to the config, from their headers alone."""
        from jaxfid.models.safetensors_io import locate

        if not self.checkpoint.is_orbax:
            locate(self.checkpoint.weight_files(), self.config)

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        self._fetch_weights()
        context = self.config.context
        self.check_tensors()
        if readout.labels and not readout.options:
            targets = label_targets(self.encoder, readout)
            if targets.last_token >= self.config.vocabulary:
                raise JaxfidError(
                    f"{self.name} has no embedding for {self.encoder.text_of(targets.last_token)!r}"
                    ", which is in a label. Its tokenizer and weights are not from the same model."
                )
        lengths = zip(self.lengths(jobs), map(_reply_room, jobs), strict=True)
        longest = max((min(n + more, context) for n, more in lengths if n <= context), default=1)
        if self._engine is None:
            self.longest = longest
            self.geometry()
        self._make_room(longest)

    def lengths(self, jobs: Sequence[Job]) -> list[int]:
        """The token count of each job's prompt."""
        prompts = [job.prompt for job in jobs]
        batches = (prompts[start : start + 256] for start in range(0, len(prompts), 256))
        return [len(tokens) for batch in batches for tokens in self.encoder.encode_many(batch)]

    def geometry(self) -> "Geometry":
        """The chunk size for the `longest` prompt. Refuses a model that does not fit."""
        from jaxfid.engine.sizing import (
            choose_geometry,
            geometry_of,
            working_bytes,
        )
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
        if (needed := weights + working_bytes(*shape, geometry, self.longest)) > free:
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

    def engine(self) -> "Engine":
        """Loads the weights, which stay until `close`."""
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

    def ablate(self, prompt: Conversation, edits: Sequence[Variant]) -> Ablations:
        variants = (None, *edits)
        tokens = self.encoder.encode_many([prompt.edited(variant) for variant in variants])
        self._make_room(min(max(map(len, tokens)), self.config.context))
        with self._on_device():
            return Ablations(variants, tokens, *self.engine()([one.tolist() for one in tokens]))

    def generate(self, prompts: Sequence[Conversation], max_tokens: int) -> Iterator[Generated]:
        from jaxfid.scorers.local.replies import greedy_replies

        with self._on_device():
            model = (self.engine().decoder, self.mesh, self.dtype, self.encoder)
            yield from greedy_replies(*model, self.checkpoint.folder, prompts, max_tokens)

    def tokens_of(self, prompt: Conversation, edits: Sequence[Edit]) -> list[slice]:
        encoded = self.encoder.encode(prompt)
        return [encoded.tokens_of(prompt, edit) for edit in edits]

    def describe(self, readout: Readout) -> ModelInfo:
        from jaxfid.models.sharding import count_parameters

        chat, notes = self.encoder.format, self.encoder.format.notes()
        details: dict[str, Any] = {
            "kind": "local",
            "method": METHOD,
            "id": self.model.id,
            "revision": self.checkpoint.commit,
            "architecture": self.config.family,
            "layers": len(self.config.layers),
            "dtype": self.dtype,
            "matmul_precision": "highest" if self.dtype == "float32" else "float32 accumulation",
            "device": jax.local_devices()[0].device_kind,
            "format": chat.title,
            "system_merged": chat.merges_system,
        }
        if readout.labels and not readout.options:
            targets = label_targets(self.encoder, readout)
            details["label_rule"], details["whole_names"] = targets.rule, targets.rule == "whole"
            details["label_tokens"] = {label: [] for label in readout.labels}
            for tokens, (label, _) in targets.slots.items():
                text = "|".join(map(self.encoder.text_of, tokens))
                details["label_tokens"][readout.labels[label]].append(text)
            if not targets.direction[0]:
                notes.append("two labels start with the same token, so it has no readout direction")
            if targets.rule == "whole" and wants_one_token(self.encoder, readout):
                notes.append("a label takes several tokens, so every spelling is scored whole")
        if self._engine is not None:
            details["attention"] = asdict(self._engine.attention_choice)
        if noise := self._noise.get(readout.key):
            details["noise"] = noise
            notes.append(
                f"{self.dtype} moved the log-odds of {noise['n']} sample variants by "
                f"{noise['rms']:.3f} (RMS) and at most {noise['max']:.3f} from float32 arithmetic"
            )
        return ModelInfo(
            family=self.model.family or self.config.family,
            open_weights=self.model.open_weights is not False,
            parameters=count_parameters(self.config),
            instruct=not chat.plain,
            notes=tuple(notes),
            details=details,
        )

    def unembedding_sample(self) -> dict[str, np.ndarray]:
        """Rows of the tokens whose text hashes lowest, so that other models pick the same."""
        from jaxfid.engine.readout import unembedding_rows

        backend, engine = self.encoder.backend, self.engine()
        size = min(backend.get_vocab_size(), self.config.vocabulary)
        # As in `PromptEncoder.text_of`, for all tokens at once.
        anchor = int(self.encoder.encode_text("a")[0])
        texts = backend.decode_batch([[anchor, token] for token in range(size)])
        lead = len(backend.decode([anchor]))
        tokens = {text[lead:]: token for token, text in enumerate(texts) if "\ufffd" not in text}
        chosen = sorted(filter(None, tokens), key=digest)[:_UNEMBEDDING_ROWS]
        ids = np.array([tokens[text] for text in chosen], np.int32)
        rows = engine.call(unembedding_rows, engine.decoder.ends, ids)
        return {"tokens": np.array(chosen), "rows": np.asarray(rows)}

    def close(self) -> None:
        if self._engine is not None:
            self._engine = None
            devices.release_host_memory()

    def _make_room(self, length: int) -> None:
        """A longer prompt than the engine was sized for may need a smaller chunk."""
        if length <= (before := self.longest):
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

    def sweep(self, engine: "Engine", jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        from jaxfid.scorers.local.sweep import Sweep

        return Sweep(engine, self.encoder, readout, int(self.weights_hash[:8], 16)).scores(jobs)

    def _measure_noise(self, jobs: Sequence[Job], readout: Readout) -> dict[str, float]:
        """Scores a sample twice with the same weights, once in float32 arithmetic."""
        from jaxfid.engine.engine import Engine

        engine = self.engine()
        exact = Engine(engine.decoder, self.mesh, "float32", engine.geometry)
        sample = [Job(job.prompt, job.edits[:_NOISE_EDITS]) for job in jobs[:_NOISE_PROMPTS]]
        runs = []
        for one in (engine, exact):
            scores = self.sweep(one, sample, replace(readout, extras=frozenset()))
            runs.append({s.prompt.key(s.edit): _log_odds(s) for s in scores if s.status == "ok"})
        errors = np.array([runs[0][key] - runs[1][key] for key in runs[0].keys() & runs[1].keys()])
        if not errors.size:
            return {}
        rms = float(np.sqrt(np.square(errors).mean()))
        return {"n": len(errors), "rms": rms, "max": float(np.abs(errors).max())}


def _reply_room(job: Job) -> int:
    """Roughly the tokens of the longest text that is scored after the prompt."""
    return max(map(len, [job.prompt.completion or "", *job.prompt.options])) // 3


def _log_odds(score: Score) -> float:
    return float(log_odds_of(label_totals(np.asarray(score.values[LOG_PROBS.name]))))
