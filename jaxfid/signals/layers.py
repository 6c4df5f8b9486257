"""A value for each layer at the readout position. v is the readout direction."""

from jaxfid.core import Signal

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

SIGNALS = [LENS, RANDOM_LENS, LAYER_DELTA_NORM, DLA_EMBEDDING, DLA_ATTENTION, DLA_MLP, LENS_KL]
