"""Ministral, whose layers may alternate windows, and Ministral 3, whose far queries grow.

Mistral 3 is a multimodal wrapper. Its text model is one of these, or a Mistral.
"""

from jaxfid.models.families import llama
from jaxfid.models.family import Family

FAMILIES = [
    Family("ministral", ("ministral",), llama.architecture, llama.NAMES),
    Family("ministral3", ("ministral3", "mistral3"), llama.architecture, llama.NAMES),
]
