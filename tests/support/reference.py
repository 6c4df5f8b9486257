"""transformers as the independent reference: each variant on its own, nothing shared.

torch is imported only when it is used, so that the quick tests run without it.
"""

from functools import cache

import numpy as np
from scipy.special import log_softmax, logsumexp

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360 = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "distilbert/distilgpt2"

STORY = (
    "The harbour froze in 1912, and the ferry stayed at its quay for 41 days. "
    "Nobody in the town had seen such ice; children walked to the island and back. "
)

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
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    if family == "gpt2":
        fields = {"n_embd": 48, "n_layer": 3, "n_head": 4} | fields
    else:
        fields = TINY | fields
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **fields)
    return save_random(folder, transformers.AutoModelForCausalLM, config, tokenizer, seed, shard)


def save_random(folder, kind, config, tokenizer, seed=0, shard="1GB"):
    import torch

    torch.manual_seed(seed)
    model = kind.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.15
        for name, weight in model.state_dict().items():
            if name.endswith("layer_scalar"):
                weight.uniform_(0.4, 0.9)
            elif name.endswith("A_log"):  # From heads that forget at once to those that never do.
                weight.copy_(torch.linspace(-7, 2, len(weight)))
    model.save_pretrained(folder, max_shard_size=shard)
    tokenizer.save_pretrained(folder)
    return str(folder)


class Reference:
    def __init__(self, name):
        import torch
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = (
            transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, attn_implementation="eager"
            )
            .eval()
            .requires_grad_(False)
        )
        body = self.model.base_model
        body = getattr(body, "language_model", body)
        names = ("norm", "ln_f", "final_layer_norm")
        self.norm = next(getattr(body, name) for name in names if hasattr(body, name))
        self.unembedding = self.model.get_output_embeddings().weight.detach().numpy()

    def text(self, system, user, completes=False, plain=False):
        if plain or not self.tokenizer.chat_template:
            joined = user if system is None else f"{system}\n\n{user}"
            return joined + ("" if completes else "\n\nAnswer:")
        turns = [] if system is None else [{"role": "system", "content": system}]
        turns.append({"role": "user", "content": user})
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def forward(self, ids):
        """Last logits, the normalised last residuals [L+1, d], and attention [L, H, T, T]."""
        import torch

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
            torch.cat([one for one in out.attentions if one is not None]).numpy(),
        )

    def forced(self, ids, continuation):
        """The summed log-probability of `continuation` after `ids`."""
        import torch

        tokens = torch.tensor([[*ids, *continuation[:-1]]])
        log_probs = self.model(tokens, logits_to_keep=len(continuation)).logits[0].log_softmax(-1)
        return float(sum(log_probs[at, token] for at, token in enumerate(continuation)))

    def spelling_ids(self, stem):
        encoded = map(self.ids, spellings(stem))
        return sorted({ids[0] for ids in encoded if len(ids) == 1})

    def label_log_probs(self, logits, stems):
        """By the paper's rule: the spellings of one token."""
        log_probs = log_softmax(logits.astype(float))
        return np.array([logsumexp(log_probs[self.spelling_ids(stem)]) for stem in stems])

    def reply_ids(self, text, reply):
        """The tokens that `reply` adds to `text`, unless it would change those of the text."""
        before, after = self.ids(text), self.ids(text + reply)
        return tuple(after[len(before) :] if after[: len(before)] == before else self.ids(reply))

    def whole_log_probs(self, text, labels, spell=None):
        """The chance of a reply whose longest spelling at the start is one of each label's."""
        owners = {
            self.reply_ids(text, reply): number
            for number, label in enumerate(labels)
            for reply in (spell or spellings)(label)
        }
        chance = dict(zip(owners, self.chances(self.ids(text), list(owners)), strict=True))
        totals, own = np.zeros(len(labels)), {}
        for reply in sorted(owners, key=len, reverse=True):
            longer = sum(share for other, share in own.items() if other[: len(reply)] == reply)
            own[reply] = chance[reply] - longer
            totals[owners[reply]] += own[reply]
        return np.log(totals)

    def chances(self, ids, replies):
        """The probability of each reply after `ids`, whose keys and values are computed once."""
        import torch

        start = self.model(torch.tensor([ids]), logits_to_keep=1)
        longest, cache = max(map(len, replies)), start.cache
        cache.batch_repeat_interleave(len(replies))
        padded = torch.tensor([[*reply, *[0] * (longest - len(reply))] for reply in replies])
        later = self.model(padded, cache=cache).logits
        logits = torch.cat([start.logits.expand(len(replies), 1, -1), later], 1)
        log_probs = logits.double().log_softmax(-1).numpy()
        return [np.exp(log_probs[row, range(len(r)), r].sum()) for row, r in enumerate(replies)]


def spellings(label):
    cases = {label, label.lower(), label.title(), label.upper()}
    return [prefix + case for prefix in ("", " ", "_") for case in cases]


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
