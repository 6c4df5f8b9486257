"""What is read inside a model, at the readout position. v is the readout direction."""

from jaxfid.core import Metric, Signal

# The final residual, and its change under an edit.
DELTA_NORM = Signal("delta_norm", "variant", metric="mag", title="size of internal change")
#: `cross_align_abs` was released with the signed cosine.
ALIGNMENT = Signal(
    "alignment", "variant", metric="align", title="direction of internal change", keeps_sign=True
)
#: The residual along v, and the length of v.
PROJECTION = Signal("projection", "variant")
DIRECTION_NORM = Signal("direction_norm", "variant")
#: The change along v, split into the residual's move and the change of the final norm's scale.
DIRECT = Signal("direct", "variant")
INDIRECT = Signal("indirect", "variant")
RESIDUAL = Signal("residual", "variant", "residuals")

OF_THE_RESIDUAL = [DELTA_NORM, ALIGNMENT, PROJECTION, DIRECTION_NORM, DIRECT, INDIRECT, RESIDUAL]

MAG = Metric(DELTA_NORM, DELTA_NORM)
ALIGN = Metric(ALIGNMENT, ALIGNMENT)

# Attention to a segment's tokens.
MEAN = Signal("attention_mean", "segment", metric="attn_mean", title="mean attention")
MAX = Signal("attention_max", "segment", metric="attn_max", title="max attention")
ROLLOUT = Signal("attention_rollout", "segment", metric="attn_rollout", title="attention rollout")

OF_ATTENTION = [MEAN, MAX, ROLLOUT]

# A value for each layer.
#: The normalised residual along v, and along a few random directions of the same length.
LENS = Signal("lens", "variant", "layers")
RANDOM_LENS = Signal("random_lens", "variant", "layers")
LAYER_DELTA_NORM = Signal("layer_delta_norm", "variant", "layers")
#: Direct logit attribution: what the embedding and each sublayer add along v.
DLA_EMBEDDING = Signal("dla_embedding", "variant", "layers")
DLA_ATTENTION = Signal("dla_attention", "variant", "layers")
DLA_MLP = Signal("dla_mlp", "variant", "layers")
#: KL(final || lens), over the whole vocabulary.
LENS_KL = Signal("lens_kl", "prompt", "lens_kl")

OF_LAYERS = [LENS, RANDOM_LENS, LAYER_DELTA_NORM, DLA_EMBEDDING, DLA_ATTENTION, DLA_MLP, LENS_KL]

SIGNALS = [*OF_THE_RESIDUAL, *OF_ATTENTION, *OF_LAYERS]
