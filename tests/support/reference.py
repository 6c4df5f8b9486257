"""transformers as the independent reference: each variant on its own, nothing shared."""

from functools import cache

import numpy as np
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360 = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "distilbert/distilgpt2"

TINY = {
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}


def save_tiny(folder, family="llama", seed=0, tokenizer=SMOL, shard="1GB", **fields):
    """A small checkpoint with random weights, gains and biases, and a real tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    if family == "gpt2":
        fields = {"n_embd": 48, "n_layer": 3, "n_head": 4} | fields
    else:
        fields = TINY | fields
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **fields)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.15
    model.save_pretrained(folder, max_shard_size=shard)
    tokenizer.save_pretrained(folder)
    return str(folder)


class Reference:
    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        ).eval()
        body = self.model.base_model
        body = getattr(body, "language_model", body)
        self.norm = body.ln_f if hasattr(body, "ln_f") else body.norm
        self.unembedding = self.model.get_output_embeddings().weight.detach().numpy()

    def text(self, system, user, completes=False):
        if not self.tokenizer.chat_template:
            joined = user if system is None else f"{system}\n\n{user}"
            return joined + ("" if completes else "\n\nAnswer:")
        turns = [{"role": "system", "content": system}] * (system is not None)
        turns.append({"role": "user", "content": user})
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    @torch.no_grad()
    def forward(self, ids):
        """Last logits, the normalised last residuals [L+1, d], and attention [L, H, T, T]."""
        out = self.model(
            torch.tensor([list(ids)]),
            output_hidden_states=True,
            output_attentions=True,
            logits_to_keep=1,
        )
        # transformers has already normalised the last hidden state.
        states = [self.norm(h[0, -1]) for h in out.hidden_states[:-1]]
        states.append(out.hidden_states[-1][0, -1])
        return (
            out.logits[0, -1].numpy(),
            torch.stack(states).numpy(),
            torch.cat(out.attentions).numpy(),
        )

    @torch.no_grad()
    def forced(self, ids, continuation):
        """The summed log-probability of `continuation` after `ids`."""
        tokens = torch.tensor([[*ids, *continuation[:-1]]])
        log_probs = self.model(tokens, logits_to_keep=len(continuation)).logits[0].log_softmax(-1)
        return float(sum(log_probs[at, token] for at, token in enumerate(continuation)))

    def spelling_ids(self, stem):
        cases = {stem, stem.lower(), stem.title(), stem.upper()}
        encoded = (self.ids(prefix + case) for prefix in ("", " ", "_") for case in cases)
        return sorted({ids[0] for ids in encoded if len(ids) == 1})

    def label_log_probs(self, logits, stems):
        log_probs = torch.tensor(logits).double().log_softmax(-1)
        return np.array([float(log_probs[self.spelling_ids(s)].logsumexp(0)) for s in stems])


@cache
def reference(name):
    return Reference(name)


def token_attention(attention):
    """The paper's three aggregations of [L, H, T, T], written out in full."""
    flow = identity = np.eye(attention.shape[-1])
    for layer in attention:
        mixed = 0.5 * layer.mean(0) + 0.5 * identity
        flow = mixed / mixed.sum(-1, keepdims=True) @ flow
    return {
        "attention_mean": attention.mean((0, 1))[-1],
        "attention_max": attention.max((0, 1))[-1],
        "attention_rollout": flow[-1],
    }
