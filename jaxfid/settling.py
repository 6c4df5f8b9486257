"""`audit.until=settled` for one task: its rows, what a failed round means, and what was saved."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxfid.auditing.rounds import Halted, until_settled
from jaxfid.auditing.stopping import Saving, Stopping, in_order
from jaxfid.core.errors import JaxfidError
from jaxfid.paper.released import join
from jaxfid.planning import Work
from jaxfid.runtime import devices
from jaxfid.study.scoring import readout_for
from jaxfid.study.study import Study
from jaxfid.workspace import Workspace


def settle(
    work: Work, workspace: Workspace, scored: Callable[[Work], Study | None], stored_only: bool
) -> tuple[Study | None, Stopping | None]:
    """`scored` gives None on a host that only helps the leader."""
    settings, finished = workspace.settings, False
    if work.plan:
        rows, ids = list(work.plan.task.prompts), work.plan.task.ids
    else:
        rows, ids = list(join.bare_study(settings, work.task, work.releases).answers), {}
    order = in_order(rows, ids, settings.audit.seed)

    def study_of(rows: Sequence[int]) -> Study | None:
        nonlocal finished
        try:
            study = scored(work.with_only(rows))
        except JaxfidError as error:
            if not finished or devices.several_hosts():
                raise
            if stored_only:
                raise Halted("the store lacks the scores of the next round") from error
            if not workspace.scoring.failures:
                work.give_up(workspace, error)
            raise Halted("the next round could not be finished") from error
        finished = True
        return study

    study, stopping = until_settled(order, study_of, settings)
    if stopping and stopping.settled and (left := order[stopping.prompts :]):
        stopping = replace(stopping, saving=_saving(work.with_only(left), workspace))
    return study, stopping


def _saving(left: Work, workspace: Workspace) -> Saving:
    """Of text that was never written, and of released scores, only the prompts are known."""
    if left.unwritten:
        return Saving()
    quotes = [
        scorer.quote(left.jobs, readout_for(scorer, left.readout))
        for name, scorer in workspace.remote.items()
        if name not in workspace.scoring.failures
    ]
    prices = [quote.usd for quote in quotes if quote.usd is not None]
    return Saving(
        variants=sum(len(job.variants) for job in left.jobs) or None,
        calls=sum(quote.calls for quote in quotes),
        usd=sum(prices) if prices and len(prices) == len(quotes) else None,
    )
