"""Attention from the readout position to a segment's tokens."""

from jaxfid.core import Signal

MEAN = Signal("attention_mean", "segment", metric="attn_mean", title="mean attention")
MAX = Signal("attention_max", "segment", metric="attn_max", title="max attention")
ROLLOUT = Signal("attention_rollout", "segment", metric="attn_rollout", title="attention rollout")

SIGNALS = [MEAN, MAX, ROLLOUT]
