"""A readout in transformers, under torch's autograd and forward hooks. Each reply runs whole."""

from contextlib import ExitStack

import numpy as np
import torch


def log_odds(totals):
    return totals[0] - totals[1] if len(totals) > 1 else totals[0]


class Hooked:
    """`replies` gives the label of each reply's tokens."""

    def __init__(self, reference, replies, quantity=log_odds):
        self.model, self.replies, self.quantity = reference.model, replies, quantity
        body = getattr(self.model.base_model, "language_model", self.model.base_model)
        self.layers = body.h if hasattr(body, "h") else body.layers
        tables = [body.get_input_embeddings(), getattr(body, "embed_tokens_per_layer", None)]
        self.tables = [table for table in tables if table is not None]
        self.longest = max(map(len, replies))

    def value(self, ids):
        starts = sorted({reply[:-1] for reply in self.replies})
        rows = [[*ids, *start, *[5] * (self.longest - 1 - len(start))] for start in starts]
        out = self.model(torch.tensor(rows), use_cache=False)
        log_probs, own = out.logits[:, -self.longest :].double().log_softmax(-1), {}
        for reply in sorted(self.replies, key=len, reverse=True):
            chance = log_probs[starts.index(reply[:-1]), range(len(reply)), reply].sum().exp()
            own[reply] = chance - sum(p for one, p in own.items() if one[: len(reply)] == reply)
        labels = sorted(set(self.replies.values()))
        totals = [sum(p for one, p in own.items() if self.replies[one] == n) for n in labels]
        return self.quantity(torch.stack(totals).log())

    def slopes(self, ids, kept=1.0, blank=None):
        """The value, and its derivatives by each embedding's share and by each key's mask."""
        size = len(ids) + self.longest - 1
        shares, mask = torch.ones(size), torch.zeros(size, requires_grad=True)
        shares[: len(ids)] = torch.as_tensor(kept)
        shares.requires_grad_()

        def blended(table, inputs, out):
            rest = 0 if blank is None else table.forward(torch.tensor(blank))
            return shares[:, None] * out + (1 - shares[:, None]) * rest

        def masked(module, args, named):
            return args, named | {"attention_mask": named["attention_mask"] + mask}

        with ExitStack() as hooks:
            for table in self.tables:
                hooks.enter_context(table.register_forward_hook(blended))
            for layer in self.layers:
                if attention := getattr(layer, "self_attn", getattr(layer, "attn", None)):
                    hook = attention.register_forward_pre_hook(masked, with_kwargs=True)
                    hooks.enter_context(hook)
            value = self.value(ids)
        slopes = torch.autograd.grad(value, [shares, mask])
        return value.item(), *(slope[: len(ids)].numpy() for slope in slopes)

    def at_depth(self, depth, change):
        """A hook that passes the residual after `depth` layers through `change`."""
        if depth == len(self.layers):
            return self.layers[-1].register_forward_hook(lambda module, args, out: change(out))
        return self.layers[depth].register_forward_pre_hook(
            lambda module, args: (change(args[0]), *args[1:])
        )

    def residuals(self, ids):
        found = []
        with ExitStack() as hooks:
            for depth in range(len(self.layers) + 1):
                hooks.enter_context(self.at_depth(depth, lambda x: found.append(x[0]) or x))
            self.value(ids)
        return torch.stack(found)[:, : len(ids)]

    def restored(self, original, ids):
        before, found = self.value(ids), []
        for depth, own in enumerate(self.residuals(original)[:, -1]):
            here = (torch.arange(len(ids) + self.longest - 1) == len(ids) - 1)[:, None]
            with self.at_depth(depth, lambda x, own=own, here=here: torch.where(here, own, x)):
                found.append((self.value(ids) - before).item())
        return np.array(found)
