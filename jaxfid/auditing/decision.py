"""The decision rules, on arrays and bootstrap draws alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from statistics import NormalDist
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.stats.agreement import FEWEST_ROWS, Series, agree, present
from jaxfid.stats.bootstrap import (
    FEWEST_PROMPTS,
    FEWEST_TO_QUALIFY,
    Agreement,
    Draws,
    Weights,
    fisher,
    widening,
)
from jaxfid.stats.sampled import DenoisedAgreement
from jaxfid.stats.shares import Estimate

Outcome = Literal["qualifies", "undecided", "fails", "not measured"]
#: The best first.
OUTCOMES: tuple[Outcome, ...] = ("qualifies", "undecided", "fails", "not measured")
#: What keeps a fidelity from deciding by itself. The last three leave some cases unknown.
Obstacle = Literal[
    "sign",
    "margin",
    "few prompts",
    "recurring text",
    "baseline",
    "one segment",
    "top segment",
    "same label",
    "constant",
    "missing values",
    "silent prompts",
    "few subsets",
]

#: A need for more than this many times the prompts in hand means an estimate on the bar.
HOPELESS = 100
_Z_LEVEL, _Z_POWER = NormalDist().inv_cdf(0.975), NormalDist().inv_cdf(0.9)
#: Only the pairs of labels whose log-odds look most inverted are resampled.
_SUSPECTS = 8


@dataclass(frozen=True, kw_only=True)
class Decision:
    """One pair's fidelity, with its 95% interval and its outcome. NaN where it is not known."""

    outcome: Outcome
    value: float
    lo: float
    hi: float
    r: float
    #: The values that were compared, and the distinct prompts that they come from.
    n: int
    prompts: int
    more_prompts: int | None = None
    inverted: bool = False
    held_back: Obstacle | None = None

    @property
    def measured(self) -> bool:
        return self.outcome != "not measured"


def signed_root(agreement: Agreement, swapped: Bool[np.ndarray, " pairs"] | bool = False) -> Draws:
    """r, or the like for RV: its square is the fidelity. `swapped` labels count as inverted."""
    if agreement.headline == "r2":
        return agreement.draws["r"]
    sign = np.where(np.reshape(swapped, (-1, 1)), -1, agreement.draws["r"])
    return np.copysign(np.sqrt(agreement.draws["rv"]), sign)


def stretch_for(tests: int, look: float = 1) -> float:
    """How much wider than at 95% intervals must be, for so many tests to share one look's chance
    of a false pass. `look` is that stretch for a single test."""
    normal = NormalDist()
    return -normal.inv_cdf(normal.cdf(-_Z_LEVEL * look) / max(tests, 1)) / _Z_LEVEL


def decide(
    agreement: Agreement,
    bar: float,
    swapped: Bool[np.ndarray, " pairs"] | bool = False,
    offered: int | None = None,
    stretch: float = 1,
    known: Float[np.ndarray, " pairs"] | float = 1.0,
) -> list[Decision]:
    """Each pair qualifies or fails only where its whole interval, made `stretch` times as wide, is
    on that side of the bar. `offered` prompts were tried, which tells how many would give a value.

    Beyond the `known` share of the cases, the two may be unrelated, or may agree wholly.
    """
    r = agreement.value("r")
    value, (lo, hi) = agreement.value(agreement.headline), agreement.interval(agreement.headline)
    r_lo, r_hi = (agreement.stretched(r, end, stretch) for end in agreement.interval("r"))
    # RV's interval is built around its unbiased estimate.
    unbiased = agreement.rv_unbiased
    centre = np.sqrt(value if unbiased is None else unbiased[:, 0].clip(0))
    low, high = (agreement.stretched(centre, end**0.5, stretch).clip(0) for end in (lo, hi))
    inverted, shares = swapped | (r_hi < 0), np.broadcast_to(known, value.shape)

    def decision(at: int) -> Decision:
        prompts, share = int(agreement.prompts[at]), float(shares[at])
        usable = prompts / offered if offered else 1
        undecided = Decision(
            outcome="undecided",
            value=float(value[at]),
            lo=float(lo[at]),
            hi=float(hi[at]),
            r=float(r[at]),
            n=int(agreement.n[at]),
            prompts=prompts,
        )
        if math.isnan(value[at]):
            return replace(undecided, outcome="not measured", lo=math.nan, hi=math.nan)
        if prompts < FEWEST_PROMPTS:
            return replace(undecided, more_prompts=math.ceil((FEWEST_PROMPTS - prompts) / usable))
        root, to_pass, to_fail = value[at] ** 0.5, bar**0.5 / max(share, 1e-9), bar**0.5 - 1 + share
        if (0 if inverted[at] else high[at]) < to_fail:
            return replace(undecided, outcome="fails", inverted=bool(inverted[at]))
        if inverted[at] or to_fail < root < to_pass:
            return replace(undecided, inverted=bool(inverted[at]), held_back="missing values")
        if low[at] > to_pass:
            passed = replace(undecided, outcome="qualifies")
            return passed if r_lo[at] > 0 else replace(undecided, held_back="sign")
        line, end = (to_pass, low[at]) if root >= to_pass else (to_fail, high[at])
        more = _more_prompts(prompts / usable, *map(agreement.straightened, (root, line, end)))
        clear = lo[at] > bar or hi[at] < bar
        return replace(undecided, more_prompts=more, held_back="margin" if clear else None)

    return [decision(at) for at in range(len(value))]


def _more_prompts(tried: float, estimate: float, bar: float, near_end: float) -> int | None:
    """To two digits, since it is rough."""
    gap, margin = abs(estimate - bar), abs(estimate - near_end)
    # The margin shrinks with the root of the prompts. The gap is itself uncertain, so aiming
    # to settle it nine times in ten settles it about four times in five.
    factor = ((1 + _Z_POWER / _Z_LEVEL) * margin / max(gap, 1e-12)) ** 2
    if not 1 < factor < HOPELESS:
        return None
    count = tried * (factor - 1)
    step = 10 ** max(int(math.log10(count)) - 1, 0)
    return math.ceil(count / step) * step


def provided(
    decision: Decision, obstacle: Obstacle, outcome: Outcome, more_prompts: int | None = None
) -> Decision:
    """With one more condition, whose own outcome is given. All must be met, and any can fail."""
    if decision.outcome in ("fails", "not measured") or decision.prompts < FEWEST_PROMPTS:
        return decision
    if outcome == "fails":
        return replace(decision, outcome="fails", held_back=obstacle, more_prompts=None)
    if decision.outcome == "qualifies" and outcome != "qualifies":
        return replace(decision, outcome="undecided", held_back=obstacle, more_prompts=more_prompts)
    return decision


def either_way(listed: Decision, filled: Decision, bar: float, obstacle: Obstacle) -> Decision:
    """An outcome stands only if it is the same without the missing values and with them filled."""
    if not listed.measured or listed.prompts < FEWEST_PROMPTS:
        return listed
    if listed.outcome == filled.outcome != "undecided":
        return listed
    needs = [side.more_prompts for side in (listed, filled) if side.outcome == "undecided"]
    apart = not needs or (listed.value > bar) != (filled.value > bar)
    if apart or filled.held_back == "missing values":
        return replace(listed, outcome="undecided", held_back=obstacle, more_prompts=None)
    more = max(filter(None, needs)) if all(needs) else None
    held_back = listed.held_back if listed.outcome == "undecided" else obstacle
    return replace(listed, outcome="undecided", held_back=held_back, more_prompts=more)


def on_enough_prompts(decision: Decision, bar: float, offered: int) -> Decision:
    """No interval can show the rare, wild disagreements that a small sample has missed."""
    if not FEWEST_PROMPTS <= decision.prompts < FEWEST_TO_QUALIFY:
        return decision
    lacking = math.ceil((FEWEST_TO_QUALIFY / decision.prompts - 1) * offered - 1e-9)
    if decision.more_prompts and decision.value > bar:
        return replace(decision, more_prompts=max(decision.more_prompts, lacking))
    return provided(decision, "few prompts", "undecided", lacking)


def share_outcome(share: Estimate, bar: float) -> Outcome:
    return "qualifies" if share.lo > bar else "fails" if share.hi < bar else "undecided"


def roots_to_rank(agreement: Agreement, swapped: Bool[np.ndarray, " pairs"]) -> Draws:
    """NaN for a fidelity that could be anything, which is neither better nor worse than another."""
    roots, vague = signed_root(agreement, swapped), agreement.prompts < FEWEST_PROMPTS
    if isinstance(agreement, DenoisedAgreement):
        low, high = agreement.interval("r")
        roots, vague = agreement.unbounded, vague | ((low == -1) & (high == 1))
    return np.where(vague[:, None], np.nan, roots)


def surely_better(
    roots: Float[np.ndarray, "candidates rivals draws"],
    prompts: int,
    straightened: Callable[[Any], Any] = fisher,
) -> Bool[np.ndarray, "candidates rivals"]:
    """Whether each candidate is surely better than each rival.

    `roots[a, b]` is candidate a on the cases that it shares with b, or NaN if those are too few.
    Differences are paired by resample, and the 95% holds for all pairs at once.
    """
    z = straightened(roots)
    differences = z - z.swapaxes(0, 1)
    deviations = np.nan_to_num(differences[..., 1:] - differences[..., :1])
    errors = np.maximum(np.sqrt(np.square(deviations).mean(-1)), 1e-6)
    largest = np.abs(deviations / errors[..., None]).max((0, 1))
    critical = max(np.quantile(largest, 0.95), _Z_LEVEL) * widening(prompts)
    # Fisher's scale magnifies rounding near 1, where exact copies must still tie.
    estimates = roots[..., 0].clip(-1, 1)
    apart = estimates - estimates.T > 1e-6
    return apart & (differences[..., 0] / errors > critical)


def swapped_labels(
    x: Series, y: Series, cluster: Int[np.ndarray, " rows"], weights: Weights, stretch: float = 1
) -> Sequence[Sequence[int]] | None:
    """RV cannot see two labels the wrong way round. None unless the log-odds of some two are surely
    inverted; then the labels that changed places, of which the target's opposite has none.

    The 95% holds for all pairs of labels at once: among thousands, some invert by chance.
    """
    if not (suspects := _suspects(x, y)):
        return None
    stretch *= -NormalDist().inv_cdf(0.025 / math.comb(x.shape[1], 2)) / _Z_LEVEL
    contrasts = [(x[:, a] - x[:, b], y[:, a] - y[:, b]) for a, b in suspects]
    agreement = agree(contrasts, cluster, weights)
    high = agreement.stretched(agreement.value("r"), agreement.interval("r")[1], stretch)
    inverted = list(compress(suspects, high < 0))
    return _exchanged(x, y, np.unique(inverted)) if inverted else None


def _suspects(x: Series, y: Series) -> list[tuple[int, int]]:
    rows = present(x) & present(y)
    if rows.sum() < FEWEST_ROWS:
        return []
    x, y = (side[rows] - side[rows].mean(0) for side in (x, y))
    with np.errstate(invalid="ignore", divide="ignore"):
        r = _of_differences(x, y) / np.sqrt(_of_differences(x, x) * _of_differences(y, y))
    inverted = np.argwhere(np.triu(r < 0, 1))
    return [(a, b) for a, b in inverted[r[tuple(inverted.T)].argsort()[:_SUSPECTS]]]


def _of_differences(
    x: Float[np.ndarray, "rows labels"], y: Float[np.ndarray, "rows labels"]
) -> Float[np.ndarray, "labels labels"]:
    """The sum of (x[a] - x[b]) (y[a] - y[b]), with no array of all the differences."""
    products = x.T @ y
    diagonal = products.diagonal()
    return diagonal[:, None] + diagonal - products - products.T


def _exchanged(x: Series, y: Series, among: Int[np.ndarray, " some"]) -> list[list[int]]:
    """The cycles of the relabelling that best restores the target. One swap inverts other pairs
    of labels too, where those two hold most of the variation."""
    from scipy.optimize import linear_sum_assignment  # Slow to import, and seldom needed.

    rows = present(x) & present(y)
    products = (x[rows] - x[rows].mean(0)).T @ y[rows]
    block = products[np.ix_(among, among)]
    places, moves = linear_sum_assignment(block, maximize=True)
    if products.trace() - block.trace() + block[places, moves].sum() <= -products.trace():
        return []
    following, cycles = dict(zip(among.tolist(), among[moves].tolist(), strict=True)), []
    while following:
        cycle = [min(following)]
        while (after := following.pop(cycle[-1])) != cycle[0]:
            cycle.append(after)
        cycles.append(cycle)
    return [cycle for cycle in cycles if len(cycle) > 1]
