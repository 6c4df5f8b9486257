"""OpenVINO GenAI, batched and with its prefix cache.

`baselines.py` runs this file with the Python of an environment that has no jaxfid. So requests and
answers are plain lists, and `children` is the file beside this one.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

Tokens = list[int]

_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}
_BATCH_TOKENS, _BLOCK_TOKENS = 2048, 32


class Methods:
    def __init__(self, export: str, dtype: str) -> None:
        self.folder, self.precision = Path(export), _PRECISIONS[dtype]
        self.pipeline: Any = None

    def export(self, checkpoint: str) -> None:
        """The weights stay as they are stored: float16 would move log-probabilities by 0.001."""
        from optimum.exporters.openvino import main_export
        from optimum.intel import OVConfig

        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            unfinished, task = Path(scratch, "export"), "text-generation-with-past"
            main_export(checkpoint, unfinished, task, ov_config=OVConfig(dtype="auto"))
            unfinished.rename(self.folder)

    def prepare(self, prompts: list[list[Tokens]]) -> None:
        """A new pipeline, since that is the only way to empty its cache."""
        import openvino_genai

        # Room for every original, and for the variants of two batches.
        blocks = [len(original) // _BLOCK_TOKENS + 1 for original, *_ in prompts]
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.num_kv_blocks = sum(blocks) + max(blocks) + 2 * _BATCH_TOKENS // _BLOCK_TOKENS
        scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = _BATCH_TOKENS, True
        precision = dict.fromkeys(
            ["INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION"], self.precision
        )
        self.pipeline = None  # Frees the last one's memory first.
        self.pipeline = openvino_genai.ContinuousBatchingPipeline(
            self.folder, scheduler, "CPU", precision
        )
        self._likeliest([prompts[0][0][::-1][:256]])  # Backwards, it warms up and is no prefix.

    def answer(self, prompts: list[list[Tokens]]) -> list[list[float]]:
        """The originals go first, so that each variant finds its start in the cache."""
        originals = self._likeliest([original for original, *_ in prompts])
        variants = iter(
            self._likeliest([tokens for _, *sequences in prompts for tokens in sequences])
        )
        return [
            [original, *(next(variants) for _ in sequences[1:])]
            for original, sequences in zip(originals, prompts, strict=True)
        ]

    def _likeliest(self, sequences: list[Tokens]) -> list[float]:
        """The log-probability of the likeliest token after each."""
        import openvino
        import openvino_genai

        config = openvino_genai.GenerationConfig(max_new_tokens=1, logprobs=1, ignore_eos=True)
        tensors = [openvino.Tensor(np.array([tokens], np.int64)) for tokens in sequences]
        results = self.pipeline.generate(tensors, [config] * len(tensors))
        return [result.m_scores[0] for result in results]


if __name__ == "__main__":
    from children import serve

    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It would call home.
    serve(Methods)
