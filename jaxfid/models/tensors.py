"""The tensors in safetensors files, of which any slice can be read by itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.models.naming import key_of

#: Each slice has a start and a stop.
Index = tuple[slice, ...]

#: Ends the name of a convolution's weights.
FILTERS = "conv1d.weight"

#: MXFP4 packs two of these in a byte, low half first. Each block of 32 has a power of two.
_FP4 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], "f4")
_FP4_PAIRS = np.stack([_FP4[np.arange(256) % 16], _FP4[np.arange(256) // 16]], axis=1)
_BLOCK, _EXPONENT_BIAS = 32, 127


@dataclass(frozen=True)
class Tensor:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, index: Index) -> np.ndarray:
        with safe_open(self.path, framework="numpy") as file:
            return file.get_slice(self.name)[index]


@dataclass(frozen=True)
class _Filters(Tensor):
    """A convolution of each channel by itself, without its middle axis of one."""

    def read(self, index: Index) -> np.ndarray:
        return super().read((index[0], slice(0, 1), index[1]))[:, 0]


@dataclass(frozen=True)
class _Mxfp4(Tensor):
    """Experts' matrices in blocks of four-bit numbers. bfloat16 holds their values exactly."""

    scales: Tensor

    def read(self, index: Index) -> np.ndarray:
        experts, rows, columns = index
        blocks = slice(columns.start // _BLOCK, -(-columns.stop // _BLOCK))
        values = np.empty([part.stop - part.start for part in index], jnp.bfloat16)
        for expert, own in enumerate(values, experts.start):
            where = (slice(expert, expert + 1), rows, blocks)
            packed = super().read((*where, slice(0, _BLOCK // 2)))[0]
            exponents = self.scales.read(where)[0].astype(np.int32) - _EXPONENT_BIAS
            whole = np.ldexp(_FP4_PAIRS[packed], exponents[..., None, None]).reshape(len(own), -1)
            own[:] = whole[:, columns.start % _BLOCK :][:, : own.shape[1]]
        return values


def tensors_in(files: Sequence[Path]) -> dict[str, Tensor]:
    """By key, from the files' headers alone."""
    tensors: dict[str, Tensor] = {}
    for path in files:
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    key, part = key_of(name), file.get_slice(name)
                    if key in tensors:
                        raise JaxfidError(f"{path.parent} holds the tensor {name} twice.")
                    tensors[key] = Tensor(path, name, tuple(part.get_shape()), part.get_dtype())
        except SafetensorError as error:
            raise JaxfidError(
                f"{path} is damaged ({first_line(error)}). Download it again."
            ) from None
    for key, one in list(tensors.items()):
        of_scales = key.removesuffix("blocks") + "scales"
        if key.endswith(FILTERS) and one.shape[1:-1] == (1,):
            channels, _, taps = one.shape
            tensors[key] = _Filters(one.path, one.name, (channels, taps), one.dtype)
        elif key.endswith("_blocks") and _is_mxfp4(one, tensors.get(of_scales)):
            shape = (*one.shape[:2], one.shape[2] * _BLOCK)
            tensors[key] = _Mxfp4(one.path, one.name, shape, "BF16", tensors.pop(of_scales))
    return tensors


def _is_mxfp4(blocks: Tensor, scales: Tensor | None) -> bool:
    if scales is None or (blocks.dtype, scales.dtype, len(scales.shape)) != ("U8", "U8", 3):
        return False
    return blocks.shape == (*scales.shape, _BLOCK // 2)
