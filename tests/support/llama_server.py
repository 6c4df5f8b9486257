"""A real llama.cpp server on loopback, serving SmolLM2-135M-Instruct in float32."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def find_binary() -> str | None:
    return shutil.which(os.environ.get("JAXFID_LLAMA_SERVER") or "llama-server")


def write_gguf(path: Path) -> Path:
    """conda-forge's llama.cpp has no converter, so this is one for this model alone."""
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    def content(name):
        return json.loads(Path(hf_hub_download(MODEL, name)).read_bytes())

    config, tokenizer = content("config.json"), content("tokenizer.json")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)

    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    control = {entry["content"] for entry in tokenizer["added_tokens"]}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(content("tokenizer_config.json")["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as weights:
        for name in weights.keys():  # noqa: SIM118
            tensor = weights.get_tensor(name).float().numpy()
            if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
                # llama.cpp rotates neighbouring rows; the checkpoint pairs each head's two halves.
                halves = tensor.reshape(count, 2, -1, tensor.shape[1])
                tensor = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(tensor.shape)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def llama_server(binary: str, folder: Path) -> Iterator[str]:
    """Yields the base URL."""
    weights, log = write_gguf(folder / "model.gguf"), folder / "llama-server.log"
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    # Flash attention and a float16 cache each move log-probabilities by about 0.01.
    options = f"--host 127.0.0.1 --port {port} -c 1024 -np 1 -t 1 -fa off -ctk f32 -ctv f32"
    with log.open("wb") as sink:
        process = subprocess.Popen(
            [binary, "-m", weights, *options.split()], stdout=sink, stderr=sink
        )
    try:
        deadline = time.monotonic() + 120
        while not _healthy(url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"llama-server did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        yield f"{url}/v1"
    finally:
        process.kill()
        process.wait()
        weights.unlink()  # 540 MB, and pytest keeps its last folders.


def _healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
