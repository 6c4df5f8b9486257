"""The usual ways to score ablations with transformers. Each returns every variant's log-odds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from jaxfid.cli.bench.random_model import RandomScorer
from jaxfid.engine.tree import Tokens, shared_length
from jaxfid.errors import JaxfidError
from jaxfid.models.safetensors_io import stored_name
from jaxfid.records import Job, Readout, label_totals, log_odds_of
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.targets import label_targets

_CAPTUM_BATCH = 16


class Baselines:
    def __init__(self, scorer: LocalScorer, readout: Readout) -> None:
        self.encoder, self.readout = scorer.encoder, readout
        self.targets = label_targets(scorer.encoder, readout) if readout.labels else None
        if self.targets is None or self.targets.longest > 1:
            raise JaxfidError(
                "The baselines read one-token labels only. Set task.label_rule=one_token, "
                "or bench.baselines=[]."
            )
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = _load(scorer, self.device).eval()

    @torch.inference_mode()
    def padded(self, job: Job) -> list[float]:
        """One padded batch, with the last logits only."""
        return self._batch(self._tokens(job))

    @torch.inference_mode()
    def kv_reuse(self, job: Job) -> list[float]:
        """Each variant resumes from the original's keys and values, at its first difference."""
        sequences = self._tokens(job)
        shared = [min(shared_length(sequences[0], one), len(one) - 1) for one in sequences]
        cache, found = transformers.DynamicCache(), {}
        # The latest fork goes first, so that the one cache only ever has to be cut shorter.
        for index in [0, *sorted(range(1, len(sequences)), key=lambda i: -shared[i])]:
            start = shared[index] if index else 0
            if start:
                cache.crop(start - cache.get_seq_length())
            else:
                cache = transformers.DynamicCache()
            tokens = torch.tensor(sequences[index][None, start:], device=self.device).long()
            logits = self.model(tokens, cache=cache, logits_to_keep=1).logits
            (found[index],) = self._log_odds(logits)
        return [found[index] for index in range(len(sequences))]

    @torch.inference_mode()
    def captum(self, job: Job) -> list[float]:
        """Captum's feature ablation over a mask of the segments."""
        from captum.attr import FeatureAblation

        originals: list[float] = []

        def score(masks: Any) -> Any:
            edits = [None if mask.all() else job.edits[int(mask.argmin())] for mask in masks]
            values = self._batch(self.encoder.encode_many([job.prompt.edited(e) for e in edits]))
            originals.extend(value for value, edit in zip(values, edits, strict=True) if not edit)
            return torch.tensor(values, dtype=torch.float64)

        present = torch.ones(1, len(job.edits), dtype=torch.float64)
        drops = FeatureAblation(score).attribute(present, perturbations_per_eval=_CAPTUM_BATCH)
        return [originals[0], *(originals[0] - drops[0].numpy())]

    def _tokens(self, job: Job) -> list[Tokens]:
        return self.encoder.encode_many([job.prompt.edited(edit) for edit in job.variants])

    def _batch(self, sequences: Sequence[Tokens]) -> list[float]:
        longest = max(map(len, sequences))
        padded = [np.pad(one, (longest - len(one), 0), constant_values=-1) for one in sequences]
        tokens = torch.tensor(np.stack(padded), device=self.device).long()
        mask = (tokens >= 0).long()
        output = self.model(
            tokens.clamp(min=0),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=1,
            use_cache=False,
        )
        return self._log_odds(output.logits)

    def _log_odds(self, logits: Any) -> list[float]:
        targets = self.targets
        assert targets is not None
        wanted = np.concatenate(targets.sequences).tolist()
        rows = logits[:, -1].float().log_softmax(-1)[:, wanted].double().cpu().numpy()
        return [float(log_odds_of(label_totals(targets.log_probs(r, self.readout)))) for r in rows]


def _load(scorer: LocalScorer, device: str) -> Any:
    folder, dtype = scorer.checkpoint.folder, getattr(torch, scorer.dtype)
    loader = transformers.AutoModelForCausalLM
    transformers.logging.disable_progress_bar()
    if not isinstance(scorer, RandomScorer):
        return loader.from_pretrained(folder, dtype=dtype, use_safetensors=True).to(device)
    if scorer.config.family == "gpt2":
        raise JaxfidError("The baselines cannot take GPT-2's shape. Use bench.baselines=[].")
    with torch.device(device):
        model = loader.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype)
    weights = dict(model.base_model.named_parameters()) | {"lm_head.weight": model.lm_head.weight}
    for name, array in scorer.arrays.items():
        values = torch.tensor(np.asarray(array, np.float32))
        transposed = name.startswith("blocks") and values.ndim == 2
        weights[stored_name(name, scorer.config)].data.copy_(values.T if transposed else values)
    return model
