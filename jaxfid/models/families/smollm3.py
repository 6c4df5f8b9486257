"""SmolLM3: Llama, with no rotation in some layers."""

from dataclasses import replace

from jaxfid.models.architecture import DecoderConfig, Layer
from jaxfid.models.families import llama
from jaxfid.models.family import Family, Fields


def architecture(fields: Fields) -> DecoderConfig:
    layers = []
    # Despite its name, `no_rope_layers` has a 1 for each layer that rotates.
    for kind, rotates in zip(fields["layer_types"], fields["no_rope_layers"], strict=False):
        mixer = llama.attention(fields, kind)
        layers.append(Layer(mixer if rotates else replace(mixer, rope=None), llama.dense(fields)))
    return llama.around(fields, layers)


#: The released config has this field, which transformers does not read.
_ACCEPTS = frozenset({"max_window_layers"})

FAMILIES = [Family("smollm3", ("smollm3",), architecture, llama.NAMES, _ACCEPTS)]
