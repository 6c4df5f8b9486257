"""The experiment's tables as figures of the report, and as summaries for the terminal."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pandas as pd

from jaxfid.paper.analyses.base import Analysis, Coverage, Finding, Unavailable
from jaxfid.paper.analyses.charts import Chart, Dots, Heatmaps
from jaxfid.paper.system_prompts import transfer
from jaxfid.paper.system_prompts.conditions import Conditions
from jaxfid.paper.system_prompts.response import Response
from jaxfid.paper.system_prompts.transplant import SHUFFLES, Transplant
from jaxfid.signals.outputs import PRED
from jaxfid.study.fidelity import Comparison

FIGURES = (
    *("condition_fidelity", "condition_pairs"),
    *("transfer_accuracy", "transfer_agreement", "transfer_means"),
    *("voice_transplant", "voice_transplant_control", "susceptibility"),
)

_matrix = partial(Heatmaps, row="donor", column="recipient")
_MEASURES = {"r": "observed", "control": "donor shuffled", "excess": "difference"}


class Summary(NamedTuple):
    """Figures for the terminal. `table` has `keys`, and value, lo, hi, n and coverage."""

    title: str
    table: pd.DataFrame
    keys: tuple[str, ...]


def findings_of(conditions: Conditions) -> tuple[list[Finding], dict[str, pd.DataFrame]]:
    """Also every table by name: one that is all null has no figure, but still says why."""
    response, transplant = Response(conditions), Transplant(conditions)
    short = conditions.baseline.names
    findings, tables, coverage = [], {}, _coverage(conditions)

    def add(
        name: str,
        title: str,
        part: int,
        caption: str,
        make: Callable[[], pd.DataFrame],
        chart: Chart,
    ) -> None:
        analysis = Analysis(name, title, (15, part), caption, lambda *_: make(), chart)
        try:
            table = tables[name] = make()
            if table[chart.value].isna().all():
                notes = table["note"].dropna().unique() if "note" in table else []
                raise Unavailable("; ".join(notes) or "the models share too few values")
        except Unavailable as reason:
            findings.append(Finding(analysis, None, {}, str(reason)))
        else:
            findings.append(Finding(analysis, table, {}, coverage=coverage))

    def by_condition() -> pd.DataFrame:
        table = response.pairs()
        labels = {f"best of {name}": f"best of {label}" for name, label in short.items()}
        return table.assign(label=table["condition"].replace(labels))

    def ranking() -> pd.DataFrame:
        table = transplant.susceptibility()
        names = table["recipient"].map(short)
        ranked = table["rank"].astype(str) + ". " + names
        return _by_measure(table.assign(label=ranked.where(table["rank"].notna(), names)))

    add(
        "condition_fidelity",
        "Fidelity under other system prompts",
        1,
        "pred compares log-odds, and attr their shifts from the baseline. Each dot is a mean over "
        "a group's pairs and a set's prompts. Under 'own best' each model has its own prompt; "
        "under 'shared best' both have one model's.",
        response.groups,
        Dots(panel="group", category="set", series="metric", value_label="mean r² (or RV)"),
    )
    add(
        "condition_pairs",
        "Fidelity under each system prompt",
        1,
        "A dot for each pair of models, with its 95% interval.",
        by_condition,
        Dots(category="label", series="metric", value_label="r² (or RV)"),
    )
    add(
        "transfer_accuracy",
        "Prompt transfer: accuracy",
        2,
        "The recipient's accuracy under the donor's best prompt, minus that under the baseline.",
        partial(transfer.accuracy_change, conditions),
        _matrix(value_label="change in accuracy", limits=None, centre=0),
    )
    add(
        "transfer_agreement",
        "Prompt transfer: agreement",
        2,
        "How often the recipient keeps its baseline answer under the donor's best prompt.",
        partial(transfer.agreement, conditions),
        _matrix(value_label="share of answers kept"),
    )
    add(
        "transfer_means",
        "Prompt transfer: the means",
        2,
        "The mean of each matrix off its diagonal, where a model gets another's best prompt, and "
        "on it, where it gets its own.",
        partial(transfer.means, conditions),
        Dots(panel="measure", category="whose_prompt", value_label="mean", limits=None),
    )
    add(
        "voice_transplant",
        "Voice transplant",
        3,
        "The correlation of the recipient's shift under the donor's best prompt with its gap to "
        "the donor. A prompt that only shrinks log-odds scores high too: read it with the control.",
        transplant.pairs,
        _matrix(value="r", value_label="voice-transplant r", limits=(-1, 1), centre=0),
    )
    add(
        "voice_transplant_control",
        "Voice transplant against its control",
        3,
        "A panel for each recipient, and a row for each donor. The control is the mean r over "
        f"{SHUFFLES} shuffles of the donor's baseline across prompts, so it owes nothing to what "
        "the donor says of a prompt.",
        lambda: _by_measure(transplant.pairs()),
        Dots(panel="recipient", category="donor", series="measure", value_label="r"),
    )
    add(
        "susceptibility",
        "Susceptibility",
        3,
        "Recipients ranked by their mean voice-transplant r over the other models as donors.",
        ranking,
        Dots(category="label", series="measure", value_label="mean voice-transplant r"),
    )
    return findings, tables


def _coverage(conditions: Conditions) -> Coverage | None:
    """Each model's under its worst condition; None where nothing is missing."""
    studies = list(map(Comparison, conditions.studies.values()))
    least: dict[str, tuple[float, ...]] = {
        name: (min(study.scored_share(name, PRED) for study in studies),)
        for name in conditions.baseline.models
    }
    return Coverage(least, []) if min(least.values()) < (1,) else None


def _by_measure(table: pd.DataFrame) -> pd.DataFrame:
    """A line each for r, its control and their difference."""
    parts, figures = [], table.filter(regex="^(r|lo|hi|control.*|excess.*)$").columns
    for column, measure in _MEASURES.items():
        prefix = "" if column == "r" else f"{column}_"
        own = {"value": table[column], "lo": table[f"{prefix}lo"], "hi": table[f"{prefix}hi"]}
        # The bounded figure belongs to r alone.
        rest = table.drop(columns=[*figures, *(table.filter(like="bounded") if prefix else [])])
        parts.append(rest.assign(measure=measure, **own))
    return pd.concat(parts, ignore_index=True)


def summaries_of(tables: dict[str, pd.DataFrame]) -> list[Summary]:
    summaries = []
    if (table := tables.get("condition_fidelity")) is not None:
        title = "Fidelity by system prompt (mean r² or RV over all pairs)"
        summaries.append(Summary(title, table[table["group"] == "all pairs"], ("set", "metric")))
    if (table := tables.get("transfer_means")) is not None:
        title = "Prompt transfer (mean over donors and recipients)"
        summaries.append(Summary(title, table, ("measure", "whose_prompt")))
    if (table := tables.get("susceptibility")) is not None:
        title = "Susceptibility (mean voice-transplant r)"
        ranked = table.sort_values("rank", kind="stable")
        summaries.append(Summary(title, ranked, ("recipient", "measure")))
    return summaries
