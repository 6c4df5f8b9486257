"""Lowers the engine's programs for a platform that is not present, from shapes alone."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import jax
import jaxtyping
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxfid.config.settings import MeshSettings
from jaxfid.engine import contrast, readout, rollout
from jaxfid.engine.engine import Engine
from jaxfid.engine.placement import Placement, compiled
from jaxfid.engine.sizing import choose_geometry
from jaxfid.engine.tree import Branch, Geometry, pack
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.decoder import Decoder
from jaxfid.models.sharding import placed, weight_bytes
from jaxfid.runtime.devices import make_mesh


@dataclass(frozen=True)
class Lowered:
    """`weight_bytes` are those of each device."""

    programs: dict[str, jax.export.Exported]
    chunk: int
    weight_bytes: int


class Rehearsal(Engine):
    """Hands each program to `prepare` once, and passes shapes from one program to the next."""

    def __init__(self, config, geometry, placement, prepare):
        decoder = Decoder(config, lambda _, weight: placed(weight, placement.dtype, placement.mesh))
        super().__init__(decoder, placement.mesh, placement.dtype, geometry)
        self.placement = _Unsent(**vars(placement))
        self.prepare, self.programs, self.results = prepare, {}, {}

    def call(self, program, *arrays, **static):
        # A program that serves several kinds of layer is named `attend`, `attend+` and so on.
        key = (program, jax.tree.structure(arrays), *map(np.shape, jax.tree.leaves(arrays)))
        if (key := (*key, *static.items())) not in self.results:
            name, function = program.__name__, compiled(program, self.placement, **static)
            while name in self.programs:
                name += "+"
            self.programs[name], self.results[key] = self.prepare(function, arrays)
        return self.results[key]

    @patch.object(jaxtyping.config, "jaxtyping_disable", True)  # Shapes stand in for arrays.
    def whole_chunk(self, length):
        """Every program of a run, on a chunk of prompts of `length` tokens."""
        chunk = full_chunk(self.geometry, length)
        paths = []
        trace = self.layers(chunk, [None] * len(self.blocks), paths.append, every_layer=True)
        self.log_probs(chunk, trace, np.zeros((1, 32), np.int32))
        self.token_attention(chunk, trace, [rollout.Wanted(one.path, 0) for one in chunk.probes])
        most = replace(chunk, probes=chunk.probes[:1] * self.geometry.probes)
        states, ends = self.states(most, trace), self.decoder.ends
        rows, depths, width = states.normalised.shape
        sizes = {"places": rows, "depths": depths, "width": width, "spellings": 12}
        originals = self.call(contrast.no_originals, **sizes)
        places, tokens = np.zeros(rows, np.int32), np.zeros((rows, 2, 12), np.int32)
        arrays = (states, originals, contrast.Probed(places, places > 0, tokens))
        directions = np.ones((contrast.RANDOM_DIRECTIONS, width), np.float32)
        self.call(contrast.contrast, ends, *arrays, directions, extras=frozenset({"layers"}))
        batches = places.reshape(-1, self.placement.mesh.shape["data"])
        self.call(readout.likeliest, ends, originals.normalised, batches, 1, depths=depths)
        return trace, paths


class _Unsent(Placement):
    def replicated(self, arrays):
        return arrays


def full_chunk(geometry: Geometry, length: int):
    branches = (Branch(np.full(length, token, np.int32)) for token in range(geometry.chunk))
    return next(chunk for chunk in pack(branches, geometry) if chunk.probes)


def _compile(function, arrays):
    program = function.lower(*arrays).compile()
    return program, program.out_info


def compiled_programs(config, geometry, mesh, length, platform="cpu"):
    """In float32 on the CPUs of `mesh`. Also returns the shapes of the trace and of the paths."""
    engine = Rehearsal(config, geometry, Placement(mesh, "float32", platform), _compile)
    held = engine.whole_chunk(length)
    return engine.programs, held


def compiled_bytes(config: DecoderConfig, geometry: Geometry, length: int) -> int:
    """What XLA allots on one CPU: two chunks' results, and the hungriest program's own."""
    programs, (trace, paths) = compiled_programs(
        config, geometry, make_mesh(MeshSettings(1, 1)), length
    )
    held = [[(layer.own, layer.keys) for layer in trace.layers], trace.streams, paths]
    memories = [program.memory_analysis() for program in programs.values()]
    scratch = max(one.temp_size_in_bytes + one.output_size_in_bytes for one in memories)
    return 2 * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(held)) + scratch


def collectives(program) -> dict[str, int]:
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    return dict(Counter(re.findall(rf" ({kinds})(?:-start)?\(", program.as_text())))


@patch("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)
@patch("jax._src.cudnn.fused_attention_stablehlo.check_compute_capability", lambda _: True)
def lower(
    config: DecoderConfig,
    platform: str,
    devices: tuple[int, int],
    device_bytes: int,
    length: int = 1024,
    dtype: str = "bfloat16",
    attention: str = "blocks",
) -> Lowered:
    """On a (`data`, `model`) mesh of `devices`."""
    mesh = AbstractMesh(devices, ("data", "model"), (AxisType.Auto, AxisType.Auto))
    if devices == (1, 1):
        mesh = make_mesh(MeshSettings(1, 1))
    weights, kind = weight_bytes(config, dtype, mesh), "gpu" if platform == "cuda" else platform
    geometry = choose_geometry(config, dtype, mesh, kind, length, device_bytes - weights)
    whole = partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, PartitionSpec()))
    # cuDNN's calls are not promised to load in later releases, which does not matter here.
    unstable = [jax.export.DisabledSafetyCheck.custom_call("__cudnn$fmhaScaleBiasSoftmax")]

    def export(function, arrays):
        exported = jax.export.export(function, platforms=[platform], disabled_checks=unstable)(
            *arrays
        )
        results = [whole(one.shape, one.dtype) for one in exported.out_avals]
        return exported, exported.out_tree.unflatten(results)

    engine = Rehearsal(config, geometry, Placement(mesh, dtype, kind, attention), export)
    engine.whole_chunk(length)
    return Lowered(engine.programs, geometry.chunk, weights)
