"""Each of the paper's main claims, and the rule by which a run bears it out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from jaxfid.core.errors import counted, listed
from jaxfid.paper.analyses import claim_checks as checks
from jaxfid.paper.analyses.base import Unavailable
from jaxfid.paper.analyses.evidence import Evidence
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.signals.residual import ALIGN, MAG
from jaxfid.stats.bootstrap import FEWEST_PROMPTS

BORNE_OUT, NOT_BORNE_OUT, MIXED = "borne out", "not borne out", "mixed"
UNDECIDED, NOT_TESTED = "undecided", "not tested by this run"

_SURELY = ", by its whole 95% interval"
_ABOVE = "{} is above {}, by the whole 95% interval of the difference"


@dataclass(frozen=True)
class Claim:
    """`paper` is the paper's own figure, which is for BoolQ unless it says otherwise."""

    name: str
    section: str
    statement: str
    paper: str
    rule: str
    check: Callable[[Evidence], checks.Margin]


CLAIMS = [
    Claim(
        "predictions_over_attributions",
        "5.2, 6",
        "Models agree more on their predictions than on their attributions.",
        "F_pred 0.71; F_attr 0.46 by sentence and 0.18 by word; the reverse on RACE",
        _ABOVE.format("The median F_pred", "the median F_attr of the same pairs"),
        partial(checks.above, PRED, ATTR),
    ),
    Claim(
        "family",
        "5.1",
        "Predictions agree more within a family than across families.",
        "0.68 to 0.91 for the closest pairs within a family; at most 0.68 across",
        _ABOVE.format("The median F_pred within a family", "that across families"),
        checks.family,
    ),
    Claim(
        "low_attributions",
        "5.2",
        "Attributions agree poorly even within a family.",
        "median F_attr 0.43",
        f"The median F_attr within a family is below {checks.LOW}{_SURELY}",
        checks.low_attributions,
    ),
    Claim(
        "words",
        "5.2",
        "Attributions agree less by word than by sentence.",
        "F_attr 0.18 against 0.46",
        "F_attr under ablation.unit=word is below that under sentence",
        checks.words,
    ),
    Claim(
        "size_over_direction",
        "5.3, 14",
        "Models agree on how far an edit moves the residual, more than on its direction.",
        "F_mag 0.81; F_align 0.17",
        _ABOVE.format("The median F_mag", "the median F_align of the same pairs"),
        partial(checks.above, MAG, ALIGN),
    ),
    Claim(
        "attention_over_attributions",
        "5.3, 14",
        "Models agree more on attention than on attributions.",
        "F_attn 0.96; F_attr 0.33",
        _ABOVE.format("The median F_attn of mean attention", "the median F_attr of the same pairs"),
        partial(checks.above, checks.ATTENTION, ATTR),
    ),
    Claim(
        "inversion",
        "6",
        "A model's attention says less of another's attributions than its own attributions do.",
        "F_attr 0.46; attention is called uncorrelated with attributions",
        _ABOVE.format("The median F_attr", "the median F_cross of mean attention, with its sign"),
        checks.inversion,
    ),
    Claim(
        "attention_methods",
        "5.3",
        "Ways of summing attention are not interchangeable: rollout stands apart.",
        "mean and max 0.47 to 0.97; rollout with either 0.05 to 0.22",
        _ABOVE.format("Over models, the median r² of mean and max", "that of mean and rollout"),
        checks.attention_methods,
    ),
    Claim(
        "final_norm",
        "5.3",
        "The final norm's rescaling is the lesser part of an attribution.",
        "15% to 23%",
        f"The mean indirect share, over models and segments, is below one half{_SURELY}",
        checks.final_norm,
    ),
    Claim(
        "depth",
        "11.3",
        "Agreement on attributions appears only in the later layers.",
        "at most 0.08 to 55% of the depth; 0.40 at the readout",
        f"Through the first half of the depth, F_attr is below {checks.EARLY:.0%} of that at the "
        "readout, by the whole 95% interval of each",
        checks.depth,
    ),
    Claim(
        "depth_gain",
        "11.3",
        "Models agree more along the readout direction than along random ones.",
        "a gain of 0.29 at the readout",
        f"The gain at the readout is above 0{_SURELY}",
        checks.depth_gain,
    ),
    Claim(
        "confidence",
        "12",
        "Attributions agree more where the models are confident.",
        "F_attr 0.61 in the top quintile; 0.27 in the lowest",
        _ABOVE.format("The median F_attr in the top quintile of confidence", "that in the lowest"),
        checks.confidence,
    ),
    Claim(
        "system_prompts",
        "15.1",
        "Under other system prompts, models agree more on predictions than on how those shift.",
        "F_pred 0.48; F_attr 0.09, on ANLI R3",
        "Under the candidates, the 95% interval of the mean F_pred lies above that of F_attr",
        checks.system_prompts,
    ),
    Claim(
        "transfer",
        "15.2",
        "A prompt that was optimised for one model does not help the others.",
        "a change in accuracy of -1.4 points, on ANLI R3",
        f"The mean change in accuracy is below +{100 * checks.NO_HELP:g} point{_SURELY}",
        checks.transfer,
    ),
    Claim(
        "cka",
        "17",
        "The fidelity of log-odds follows the similarity of whole residuals.",
        "a correlation over 10 pairs, shown without a number",
        "Over pairs, CKA rises with F_pred and with F_attr, each at p < 0.05 in Mantel's test",
        checks.cka,
    ),
    Claim(
        "within_answers",
        "revision",
        "Some of the agreement on predictions comes only from knowing the answer.",
        "F_pred falls from about 0.7 to 0.2 where both are right",
        _ABOVE.format("The median F_pred", "its mean within the true answers"),
        checks.within_answers,
    ),
]

_OF_A_CLAIM = ["claim", "section", "statement", "paper", "rule"]


def by_task(evidence: Evidence) -> pd.DataFrame:
    """A line for each claim. `margin` is positive in the claim's favour."""
    lines, task = [], evidence.comparison.study.task.name
    for claim in CLAIMS:
        own = claim.name, claim.section, claim.statement, claim.paper, f"{claim.rule}."
        try:
            margin = claim.check(evidence)
            outcome, found = _outcome(margin), margin.found
            if margin.prompts < FEWEST_PROMPTS:
                found += f", on only {counted(margin.prompts, 'prompt')}"
            figures = margin.value, margin.lo, margin.hi
        except Unavailable as reason:
            outcome, found, figures = NOT_TESTED, str(reason), (np.nan, np.nan, np.nan)
        lines.append((*own, task, outcome, found, *figures))
    columns = [*_OF_A_CLAIM, "task", "outcome", "found", "margin", "lo", "hi"]
    return pd.DataFrame(lines, columns=columns)


def by_claim(lines: pd.DataFrame) -> pd.DataFrame:
    """Over all tasks, with the claims that none tested last."""
    claims = pd.DataFrame(
        own.iloc[0][_OF_A_CLAIM].to_dict() | _overall(own)
        for _, own in lines.groupby("claim", sort=False)
    )
    last = claims["outcome"] == NOT_TESTED
    return pd.concat([claims[~last], claims[last]], ignore_index=True)


def _outcome(margin: checks.Margin) -> str:
    if margin.prompts < FEWEST_PROMPTS or margin.holds is None:
        return UNDECIDED
    return BORNE_OUT if margin.holds else NOT_BORNE_OUT


def _overall(lines: pd.DataFrame) -> dict[str, str]:
    tested = lines[lines["outcome"] != NOT_TESTED]
    if tested.empty or len(lines) == 1:
        return {"outcome": lines["outcome"].iloc[0], "found": lines["found"].iloc[0]}
    tasks = {
        outcome: lines["task"][lines["outcome"] == outcome].tolist()
        for outcome in (BORNE_OUT, NOT_BORNE_OUT, UNDECIDED, NOT_TESTED)
    }
    decided = [outcome for outcome in (BORNE_OUT, NOT_BORNE_OUT) if tasks[outcome]]
    settled = tested[tested["outcome"] != UNDECIDED]
    first = (settled if decided else tested).iloc[0]
    said = [f"On {first['task']}: {first['found']}"]
    said += [
        f"{outcome.removesuffix(' by this run').capitalize()} on {listed(names)}"
        for outcome, names in tasks.items()
        if names
    ]
    if len(decided) > 1:
        overall = MIXED
    else:  # It takes most of the tasks that tested it.
        overall = decided[0] if 2 * len(settled) > len(tested) else UNDECIDED
    return {"outcome": overall, "found": ". ".join(said)}
