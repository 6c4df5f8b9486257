"""llama.cpp's server with its prompt cache, on loopback, over an exact copy of the weights."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfid.bench.children import Baseline, Child, Query
from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.models.architecture import DecoderConfig, Dense
from jaxfid.models.tensors import tensors_in

_WITHOUT = "Take llama_cpp out of bench.baselines."
#: A proxy that the environment names must not see requests to this machine.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
#: Lifts the labels above every other token, and leaves their ratios as they are.
_BIAS = 100.0
_LOADING_SECONDS = 600


def binary() -> str:
    if path := shutil.which(os.environ.get("JAXFID_LLAMA_SERVER") or "llama-server"):
        return path
    raise JaxfidError(
        "The baseline llama_cpp needs llama-server. Put it on PATH, or name it in "
        "JAXFID_LLAMA_SERVER."
    )


@contextmanager
def served(
    config: DecoderConfig, dtype: str, folder: Path, scratch: Path, longest: int
) -> Iterator[Baseline]:
    weights, on_cpu = scratch / "model.gguf", jax.default_backend() == "cpu"
    if not (on_cpu or _sees_an_accelerator()):
        raise JaxfidError(f"This llama-server cannot use the accelerator. {_WITHOUT}")
    _write_gguf(folder, config, dtype, weights)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -c {longest + 2} -np 1 -ngl {0 if on_cpu else 999}"
    options += " --offline --cache-ram 0"  # Else one round would find the last one's prompts.
    if dtype == "float32":
        # Flash attention and a float16 cache each move log-probabilities by about 0.01.
        options += " -fa off -ctk f32 -ctv f32"
    command = [binary(), "-m", str(weights), *options.split()]
    with Child(command, stdout=subprocess.DEVNULL) as server:
        deadline = time.monotonic() + _LOADING_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(ChildProcessError):
                _request(port, "health", timeout=5)
                break
            time.sleep(0.05)
        else:
            server.kill()
            raise JaxfidError(f"llama-server did not start: {server.last_words()}. {_WITHOUT}")
        yield Baseline(partial(_answers, port))


def _sees_an_accelerator() -> bool:
    listing = subprocess.run([binary(), "--list-devices"], capture_output=True, text=True).stdout
    return bool(re.search(r"^\s+[A-Za-z]+\d+:", listing, re.MULTILINE))


def _request(port: int, path: str, timeout: float | None = None, **fields: Any) -> Any:
    body = json.dumps(fields).encode() if fields else None
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", body, headers)
    try:
        with _DIRECT.open(request, timeout=timeout) as reply:
            return json.load(reply)
    except OSError as error:
        raise ChildProcessError(f"llama-server gave {first_line(error)}") from None


def _answers(port: int, queries: Sequence[Query]) -> list[np.ndarray]:
    """Log-probabilities up to a constant for each sequence, which log-odds cancel."""
    answers = [np.empty((len(query.sequences), *query.wanted.shape)) for query in queries]
    for number, query in enumerate(queries):
        wanted = query.wanted[0].tolist()
        for index, _ in query.forks():
            reply = _request(
                port,
                "completion",
                prompt=query.sequences[index].tolist(),
                cache_prompt=bool(number or index),
                n_predict=1,
                logit_bias=[[token, _BIAS] for token in wanted],
                samplers=["top_k"],
                top_k=len(wanted),
                n_probs=len(wanted),
                post_sampling_probs=True,
            )
            listed = reply["completion_probabilities"][0]["top_probs"]
            probabilities = {entry["id"]: entry["prob"] for entry in listed}
            with np.errstate(divide="ignore"):  # The server leaves out what rounds to zero.
                answers[number][index, 0] = np.log([probabilities.get(t, 0.0) for t in wanted])
    return answers


def _write_gguf(folder: Path, config: DecoderConfig, dtype: str, path: Path) -> None:
    import gguf

    kind, mlp = config.attentions[0], config.layers[0].mlp
    rope = kind.rope
    plain = rope and rope.kind == "default" and not any(layer.window for layer in config.attentions)
    if config.family not in ("llama", "qwen2") or rope is None or not plain:
        raise JaxfidError(
            f"Only Llama and Qwen2 models with plain RoPE are converted for llama.cpp. {_WITHOUT}"
        )
    assert isinstance(mlp, Dense)
    writer = gguf.GGUFWriter(path, config.family, use_temp_file=True)
    writer.add_block_count(len(config.layers))
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(mlp.width)
    writer.add_head_count(kind.heads)
    writer.add_head_count_kv(kind.kv_heads)
    writer.add_key_length(kind.head_size)
    writer.add_value_length(kind.head_size)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_rope_freq_base(rope.theta)
    writer.add_rope_dimension_count(kind.head_size)
    # Prompts arrive as ids, so the tokens need no real text.
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")
    writer.add_token_list([f"t{token}" for token in range(config.vocabulary)])
    writer.add_token_merges(["t 0"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.family.upper()], len(config.layers))
    for stored in tensors_in(sorted(folder.glob("*.safetensors"))).values():
        if (renamed := names.get_name(stored.name, try_suffixes=(".weight", ".bias"))) is None:
            continue
        tensor = stored.whole()
        if config.family == "llama" and stored.name.split(".")[-2] in ("q_proj", "k_proj"):
            # llama.cpp rotates neighbouring rows; the checkpoint pairs a head's two halves.
            halves = tensor.reshape(-1, 2, kind.head_size // 2, *tensor.shape[1:])
            tensor = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(tensor.shape)
        if dtype == "bfloat16" and tensor.ndim == 2:
            bits = tensor.astype(jax.numpy.bfloat16).view(np.uint8)
            writer.add_tensor(renamed, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(renamed, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
