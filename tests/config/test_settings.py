"""What a setting may hold, and how a value is read."""

from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

from jaxfid.config.limits import Between
from jaxfid.config.settings import AblationSettings, Settings
from jaxfid.config.validation import validated
from jaxfid.core.errors import JaxfidError

SECTIONS = {key.name: key.type for key in fields(Settings) if is_dataclass(key.type)}
RANGES = {
    f"{section}.{name}": limit
    for section, schema in SECTIONS.items()
    for name, limit in schema.limits().items()
    if isinstance(limit, Between)
}


def read(key, value):
    section, name = key.split(".")
    return getattr(getattr(validated(Settings, {section: {name: value}}), section), name)


@pytest.mark.parametrize("key", RANGES)
def test_a_range_holds_its_ends_and_names_its_key(key):
    least, most = RANGES[key].least, RANGES[key].most
    assert read(key, least) == least
    with pytest.raises(JaxfidError, match=rf"^{key} is .* at least"):
        read(key, int(least) - 1)
    if most:
        assert read(key, most) == most
        with pytest.raises(JaxfidError, match=rf"^{key} is .* at most"):
            read(key, most + 1)


@pytest.mark.parametrize(
    "key",
    [
        *("task.max_tokens", "ablation.subsets", "ablation.budget", "bootstrap.resamples"),
        *("integrated.max_steps", "system_prompts.steps", "engine.chunk", "api.samples"),
    ],
)
def test_a_slip_that_would_multiply_the_work_is_refused(key):
    with pytest.raises(JaxfidError, match="at most"):
        read(key, 10**8)


def test_a_section_that_is_made_directly_is_checked_too():
    with pytest.raises(JaxfidError, match=r"Unknown ablation\.unit 'wrd'"):
        AblationSettings("wrd")


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("task.limit", "3", 3),
        ("task.limit", None, None),
        ("task.id", 2024, "2024"),
        ("task.path", Path("a.csv"), "a.csv"),
        ("task.labels", ("${a}", 1), ["${a}", "1"]),
        ("task.variants", "False", False),
        ("task.turns", ({"content": ["${a}"]},), [{"content": ["${a}"]}]),
        ("budget.max_usd", 3, 3.0),
        ("api.refresh", 5, 5),
        ("api.refresh", True, True),
        ("api.refresh", "true", True),
        ("api.refresh", "1", 1),  # True would pay for every reply again.
        ("task.answer_values", list(np.array([1, 0])), ["1", "0"]),
        ("task.answer_values", list(np.array([True, False])), ["True", "False"]),
        ("task.labels", OmegaConf.create(["a", "b"]), ["a", "b"]),
        ("api.extra", OmegaConf.create({"stop": ["a"]}), {"stop": ["a"]}),
    ],
)
def test_a_value_takes_its_settings_type(key, given, expected):
    assert repr(read(key, given)) == repr(expected)


@pytest.mark.parametrize(
    ("key", "given"),
    [
        *(("task.limit", wrong) for wrong in ("ten", 2.5, True, [1])),
        *(("task.labels", wrong) for wrong in ("yes", None, [["a"]], {"a": "b"})),
        *(("task.name", wrong) for wrong in (None, ["a"])),
        ("task.variants", "maybe"),
        ("task.item_template", len),
        ("budget.max_usd", True),
        ("api.extra", ["a"]),
    ],
)
def test_a_value_of_another_kind_is_refused(key, given):
    with pytest.raises(JaxfidError, match=f"{key} cannot be"):
        read(key, given)
