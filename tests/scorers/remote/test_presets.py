"""The presets of hosted models, against the vendors' own SDKs."""

import re
from typing import get_args

import pytest

from jaxfid.config.presets import Presets

PRESETS = Presets()
MODELS = [PRESETS.model(name) for name in PRESETS.files("model")]


def names_in(kind):
    return {
        name
        for one in get_args(kind)
        for name in ([one] if isinstance(one, str) else names_in(one))
    }


@pytest.mark.slow
def test_each_vendor_lists_the_models_that_have_no_notice():
    from anthropic.types import Model
    from google.genai._gaos.types.interactions.model import Model as GeminiModel
    from openai.types import ChatModel

    for provider, kind in (("anthropic", Model), ("gemini", GeminiModel), ("openai", ChatModel)):
        own = [one for one in MODELS if one.provider == provider and not one.open_weights]
        live = {one.id.partition(":")[2] for one in own if not one.notice}
        assert live and live <= names_in(kind)


def test_a_notice_names_released_scores_and_a_live_preset(published_dir):
    live = {one.name for one in MODELS if not one.notice}
    notices = [one.notice for one in MODELS if one.notice]
    assert len(notices) == 7
    for notice in notices:
        assert live & {word.rstrip(".,") for word in notice.split()}
    released = re.findall(r"published:(\S+)\. ", " ".join(notices))
    assert len(released) == 6
    for name in released:
        assert (published_dir / f"boolq/sentence/{name}_tokens.tsv.gz").exists()
