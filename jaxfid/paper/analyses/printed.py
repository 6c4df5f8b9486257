"""What print calls the code names in a table. A subscript is written as in F_attr."""

import re
from collections.abc import Mapping

from jaxfid.signals import catalogue

_METRICS = {
    **{name: f"F_{name}" for name in ("pred", "attr", "mag", "align")},
    "align_unsigned": "unsigned F_align",
    "attr_sentence": "F_attr by sentence",
    "sampled_pred": "S_pred",
    "sampled_attr": "S_attr",
}
_SIGNALS = {"mag": "magnitude", "align": "alignment"}
_CROSS = re.compile(r"cross_(\w+?)(_abs)?")
_OTHERS: Mapping[str, Mapping[str, str]] = {
    "sublayer": {"mlp": "MLP"},
    "projection": {
        "gaussian": "random Gaussian",
        "coupled": "coupled unembeddings",
        "uncoupled": "uncoupled unembeddings",
    },
    "quantity": {"delta norm": "‖Δz‖", "delta log-odds": "Δz · v", "cosine": "cos(Δz, v)"},
    "whose_prompt": {"another model's": "another model’s prompt", "its own": "its own prompt"},
    "by": {"mean": "the models’ mean"},
}


def printed(column: str, value: str) -> str:
    """Only a column of jaxfid's own names is changed, so a user's label "pred" stays as it is."""
    if column == "metric":
        return metric_name(value)
    if column == "signal":
        return signal_name(value)
    return _OTHERS.get(column, {}).get(value, value)


def metric_name(code: str) -> str:
    """Whatever follows the name, such as "(system only)", is kept."""
    name, space, rest = code.partition(" ")
    if cross := _CROSS.fullmatch(name):
        name = f"{signal_name(cross[1])} → {'|attribution|' if cross[2] else 'attribution'}"
    return (_METRICS.get(name) or signal_name(name)) + space + rest


def signal_name(code: str) -> str:
    """From the name of the signal's own metric, such as attn_mean."""
    titles = {one.metric: one.title for one in catalogue().values() if one.metric and one.title}
    return _SIGNALS.get(code) or titles.get(code, code)
