"""The verdict in words that need no knowledge of the paper.

`lines` are one level's, the best first, with the candidates under the names to be shown.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from jaxfid.auditing.breakdown import CONFIDENCE, THIRDS
from jaxfid.auditing.decision import FEWEST_PROMPTS, HOPELESS
from jaxfid.errors import listed
from jaxfid.metrics.digits import with_interval
from jaxfid.signals.outputs import PRED
from jaxfid.study.cautions import POOR_FIT
from jaxfid.study.responses import SOURCES

QUESTIONS = {
    "prediction": "Does a candidate lean the way {} does, prompt by prompt?",
    "attribution": "Does editing a part of the prompt move a candidate as it moves {}?",
    "cross-level": "Do a candidate's internal signals show which parts {} relies on?",
}
_CLAIMS = {
    "prediction": "To predict how {} leans",
    "attribution": "To explain which text drives {}",
    "cross-level": "To explain {} by another model's internals",
}
_LOW_MASS, _LOW_COVERAGE, LOW_SAME_LABEL = 0.5, 0.95, 0.75
#: An outcome that rests on fewer of the cases than this says so in the answer itself.
THIN_COVERAGE = 0.5
_NOTABLE_FLOOR = 0.1
_QUOTED = 50
_LABELS = "same label"
_HELD_BACK = {
    "sign": "it is above the bar, but may be inverted",
    "early look": "it is clear of the bar, but not by the margin that an early look needs",
}


def joined(items: Sequence[str]) -> str:
    if 1 < len(items) <= 4:
        return f"{', '.join(items[:-1])} and {items[-1]}"
    return listed(items, 3)


def _names(lines: pd.DataFrame) -> str:
    return joined(lines["candidate"].tolist())


def _verb(lines: pd.DataFrame, one: str, several: str) -> str:
    return f"{_names(lines)} {one if len(lines) == 1 else several}"


def against(value: float, bar: float | None = None) -> str:
    return with_interval(value, None, None, bar=bar)[0]


def share(value: float) -> str:
    """Only the whole is 100%."""
    return f"{min(value, 0.99) if value < 1 else value:.0%}"


def span(lo: float, hi: float) -> str:
    return f"95% interval {share(lo)} to {share(hi)}"


def quoted(text: str) -> str:
    """A user's text, on one line and short."""
    text = " ".join(text.split())
    return f"“{text}”" if len(text) <= _QUOTED else f"“{text[:_QUOTED]}…”"


def swaps_in_words(swaps: Sequence[tuple[str, str]]) -> str:
    return joined([f"{quoted(a)} with {quoted(b)}" for a, b in swaps])


def headline(level: str, lines: pd.DataFrame, target: str) -> str:
    """One level's answer."""
    claim, measured = _CLAIMS[level].format(target), lines[lines["outcome"] != "not measured"]
    passed = measured[measured["outcome"] == "qualifies"]
    kind = "measured candidates" if len(measured) < len(lines) else "candidates"
    count = f"{len(measured)} {kind}"
    if measured.empty:
        return f"{claim}: not measured, since {lines['reason'].iloc[0]}."
    if (coverage := measured["coverage"].iloc[0]) < THIN_COVERAGE:
        claim += f" (judged on as few as {share(coverage)} of the cases)"
    if len(passed) > 3:
        return f"{claim}, {len(passed)} of the {count} qualify."
    if len(passed):
        return f"{claim}, {_verb(passed, 'qualifies', 'qualify')}."
    if (measured["outcome"] == "undecided").any():
        return f"{claim}, none qualifies yet: these prompts do not settle it."
    if len(measured) == 1:
        return f"{claim}, none qualifies."
    return f"{claim}, none of the {count} qualifies."


def details(lines: pd.DataFrame, groups: pd.DataFrame, target: str) -> list[str]:
    """What stands behind the answer, and what qualifies it. `groups` is the level's breakdown."""
    measured = lines[lines["outcome"] != "not measured"]
    if measured.empty:
        return []
    said = [
        *_standing(measured, target),
        *(held_by_labels(line) for _, line in measured.iterrows() if line["held_back"] == _LABELS),
        *_undecided(measured[measured["outcome"] == "undecided"]),
        *floors(measured),
        *_reservations(measured, groups, target),
        *gaps(measured),
    ]
    for reason, own in lines[lines["outcome"] == "not measured"].groupby("reason", sort=False):
        who = _names(own) if len(own) < 3 else f"{len(own)} candidates"
        said.append(f"Not measured for {who}: {reason}.")
    return said


def _standing(measured: pd.DataFrame, target: str) -> Iterator[str]:
    best, ranked = measured.iloc[0], measured.dropna(subset="rank")
    leaders, bar = ranked[ranked["rank"] == ranked["rank"].min()], best["bar"]
    if best["r"] > 0 and not best["inverted"]:
        if len(leaders) > 1:
            yield f"{_names(leaders)} are tied for first place."
        lead = " is the best, and" if len(ranked) > 1 and len(leaders) == 1 else ""
        value, lo, hi = with_interval(best["value"], best["lo"], best["hi"], bar=bar)
        span = f" (95% interval {lo} to {hi})" if lo else ""
        who = f"{best['candidate']}{lead}"
        yield f"{who} has a fidelity of {value}{span}, against a bar of {bar:g}."
        if pd.notna(same := best["same_label"]):
            yield f"It prefers the same label as {target} on {share(same)} of the prompts."
        yield from _outranked(ranked)
        opened = ranked[ranked["open_weights"] & ~ranked["inverted"]]
        if len(opened) and not leaders["open_weights"].any():
            first = opened[opened["rank"] == opened["rank"].min()]
            value = against(first["value"].max(), bar)
            yield (
                f"Of those known to be open, {_verb(first, 'ranks', 'rank')} highest, "
                f"with {'a fidelity of' if len(first) == 1 else 'up to'} {value}."
            )
    elif not measured["inverted"].all():
        yield f"No candidate is seen to move with {target}."
    for line in measured.dropna(subset="swapped").itertuples():
        yield f"{line.candidate} swaps {line.swapped}, which never qualifies."
    if len(inverted := measured[measured["inverted"] & measured["swapped"].isna()]):
        yield f"{_verb(inverted, 'moves', 'move')} opposite to {target}, which never qualifies."


def _outranked(ranked: pd.DataFrame) -> Iterator[str]:
    """Why a higher figure than the best's has a lower rank."""
    higher = ranked[~ranked["inverted"] & (ranked["r"] > 0)].dropna(subset="rival")
    best = ranked["value"].head(1).max()
    higher = higher[(higher["value"] > best) & (higher["value"].map(against) != against(best))]
    if len(higher):
        line = higher.loc[higher["value"].idxmax()]
        yield (
            f"Ranks compare each two candidates on the {_cases(line)} that both have: "
            f"{line['candidate']} reaches {against(line['value'])} on its own {line['n']:,}, but "
            f"on the {line['shared_n']:,} that it shares with {line['rival']} it has "
            f"{against(line['shared_value'], line['rival_value'])} against "
            f"{against(line['rival_value'], line['shared_value'])}."
        )


def _cases(line: pd.Series) -> str:
    return {PRED.name: "prompts", SOURCES.name: "attributions"}.get(line["metric"], "edits")


def floors(measured: pd.DataFrame) -> Iterator[str]:
    """For the best, and for any that qualifies without being clearly above its floor."""
    best, passed = measured.iloc[0], measured[measured["outcome"] == "qualifies"]
    trivial = passed[passed["lo"] <= passed["floor_surface"]]
    line = trivial.loc[trivial["floor_surface"].idxmax()] if len(trivial) else best
    if len(trivial) or line["floor_surface"] >= max(line["value"] / 2, _NOTABLE_FLOOR):
        names = line["surface"].split(", ")
        features = joined(names) if len(names) < 3 else "a fit to the text's surface"
        said = f"With no model at all, {features} alone can reach {against(line['floor_surface'])}"
        if len(trivial):
            said += f"; {_verb(trivial, 'is', 'are')} not clearly better than that"
        yield f"{said}."
        if pd.notna(line["beyond_floor"]):
            yield f"With that removed, {line['candidate']} has {against(line['beyond_floor'])}."
    if best["statistic"] == "rv" and best["floor_shuffled"] >= _NOTABLE_FLOOR:
        yield (
            "With so many labels for so few prompts, even shuffled values reach "
            f"{against(best['floor_shuffled'])}; the lower end of the interval allows for that."
        )


def held_by_labels(line: pd.Series) -> str:
    state = "fails" if line["outcome"] == "fails" else "is undecided"
    return (
        f"{line['candidate']} {state} by its labels: they match on {share(line['same_label'])} of "
        f"the prompts ({span(line['same_label_lo'], line['same_label_hi'])}), against a bar of "
        f"{100 * line['same_label_bar']:g}%."
    )


def _undecided(lines: pd.DataFrame) -> Iterator[str]:
    if len(few := lines[lines["prompts"] < FEWEST_PROMPTS]):
        yield (
            f"A verdict needs {FEWEST_PROMPTS} distinct, usable prompts, and "
            f"{_verb(few, 'has', 'have')} fewer: add at least {few['more_prompts'].max():,}."
        )
    for line in lines[lines["prompts"] >= FEWEST_PROMPTS].itertuples():
        if pd.notna(line.held_back):
            if why := _HELD_BACK.get(str(line.held_back)):
                yield f"{line.candidate} is undecided: {why}."
            continue
        need = (
            f"it is so near the bar that even {HOPELESS} times the prompts may not"
            if pd.isna(line.more_prompts)
            else f"about {line.more_prompts:,} more prompts would probably"
        )
        yield f"{line.candidate} is undecided: {need} settle it."


def _reservations(measured: pd.DataFrame, groups: pd.DataFrame, target: str) -> Iterator[str]:
    best, passed = measured.iloc[0], measured[measured["outcome"] == "qualifies"]
    if len(shifted := passed[passed["same_label"] < LOW_SAME_LABEL]):
        yield (
            f"Do not take answers from {_names(shifted)}: the leaning is alike, but the label "
            f"matches on as few as {share(shifted['same_label'].min())} of the prompts."
        )
    yield from weakest_group(best, groups, target)
    if best["ceiling"] < best["bar"]:
        yield (
            f"{target} varies so much from call to call that even a perfect copy would reach "
            f"only about {best['ceiling']:.2f}."
        )


def weakest_group(best: pd.Series, groups: pd.DataFrame, target: str) -> Iterator[str]:
    own = groups[(groups["candidate"] == best["candidate"]) & (groups["outcome"] == "fails")]
    # The surer thirds can be so narrow that a low r² there says nothing of the candidate.
    own = own[(own["by"] != CONFIDENCE) | (own["group"] == THIRDS[0])]
    if best["outcome"] == "qualifies" and len(own):
        weakest = own.loc[(own["value"] * np.sign(own["r"])).idxmin()]
        where = (
            f"On the third of the prompts where {target} is least sure"
            if weakest["by"] == CONFIDENCE
            else f"Where {weakest['by']} is “{weakest['group'][:40]}”"
        )
        found = "is inverted" if weakest["inverted"] else f"drops to {weakest['value']:.2f}"
        yield f"{where}, {best['candidate']} {found}."


def gaps(measured: pd.DataFrame) -> Iterator[str]:
    best = measured.iloc[0]
    # The best candidate's gaps, or a qualifying one's if those are much larger.
    thin = measured[(measured["outcome"] == "qualifies") & (measured["coverage"] < THIN_COVERAGE)]
    line = thin.loc[thin["coverage"].idxmin()] if len(thin) else best
    if line["coverage"] < _LOW_COVERAGE:
        yield (
            f"The figure for {line['candidate']} rests on {share(line['coverage'])} of the "
            f"{_cases(line)}; on the rest, a model gave no probability for some label."
        )
    second = measured["bounded_outcome"]
    if len(fragile := measured[second.notna() & (second != measured["outcome"])]):
        yield (
            f"The outcome for {_names(fragile)} hangs on the missing values: a rough guess at "
            "them changes it."
        )


def poor_fits(fits: pd.Series) -> list[str]:
    """`fits` has each model's typical held-out R²."""
    poor = [f"{name} ({fit:.2f})" for name, fit in fits.items() if fit < POOR_FIT]
    if not poor:
        return []
    return [
        f"The fit to the subsets has a low held-out R² for {joined(poor)}, so the attribution "
        "level compares noisy estimates. More ablation.subsets, or a coarser unit, may help."
    ]


def low_mass(masses: pd.Series) -> list[str]:
    """`masses` has the share of the probability that each model typically gives the labels."""
    low = [f"{name} ({mass:.1%})" for name, mass in masses.items() if mass < _LOW_MASS]
    if not low:
        return []
    return [
        f"The labels hold less than half of the probability for {joined(low)}, so the figures "
        "describe a preference among the labels, and not what the model would say."
    ]
