"""`command=check`: what a run would do and cost. Loads no weights, and calls no API."""

from collections.abc import Sequence
from pathlib import Path

from jaxfid import analyses
from jaxfid.engine.sizing import working_bytes
from jaxfid.engine.tree import shared_length
from jaxfid.errors import listed
from jaxfid.models.sharding import count_parameters, weight_bytes
from jaxfid.records import Job, Readout
from jaxfid.report.terminal import print_table
from jaxfid.scorers.local import LocalScorer
from jaxfid.scorers.remote import RemoteScorer
from jaxfid.scorers.sweep import context_problem
from jaxfid.scorers.targets import completion_targets, label_targets
from jaxfid.study.released import check_rows
from jaxfid.study.scoring import pending
from jaxfid.study.workspace import Workspace
from jaxfid.text.plan import Plan
from jaxfid.text.tasks import readout_of

_SAMPLED_JOBS = 40


def main(workspace: Workspace, out: Path) -> None:
    analyses.chosen(workspace.settings.analyses)
    for task in workspace.tasks():
        plan, releases = workspace.plan(task), workspace.releases(task)
        workspace.check_target(releases)
        for name, released in releases.items():
            print(f"{name}: {len(released.rows):,} released prompts; nothing to score.")
        if plan is None:
            continue
        check_rows(plan, releases)
        _print_plan(plan)
        for scorer in workspace.scorers:
            print(f"\n== {scorer.name}")
            if isinstance(scorer, LocalScorer):
                _print_local(workspace, scorer, plan, readout_of(task))
            elif isinstance(scorer, RemoteScorer):
                _print_remote(workspace, scorer, plan, readout_of(task))


def _print_plan(plan: Plan) -> None:
    task = plan.task
    print(f"{task.settings.name}: {len(task.prompts):,} prompts, {len(plan.segments):,} segments")
    for note in task.notes:
        print(f"Note: {note}")
    if task.skipped:
        print("Skipped:", listed([f"row {row} ({why})" for row, why in task.skipped.items()]))
    if len(plan.segments):
        row = plan.segments["row"].iloc[0]
        own = plan.segments[plan.segments["row"] == row]
        lines = [(s.role, f"{s.start}-{s.end}", repr(s.text)) for s in own.head(20).itertuples()]
        title = f"Segments of row {row} ({len(lines)} of {len(own)})"
        print_table(title, ["role", "span", "text"], lines, texts=3)


def _print_local(workspace: Workspace, scorer: LocalScorer, plan: Plan, readout: Readout) -> None:
    encoder, config, jobs = scorer.encoder, scorer.config, plan.jobs
    print(encoder.format.render(jobs[0].prompt).text + "▮")
    info = scorer.describe(readout)
    for label, tokens in info.details.get("label_tokens", {}).items():
        print(f"Tokens of {label!r}: {', '.join(map(repr, tokens))}")
    for note in info.notes:
        print(f"Note: {note}.")
    labels = label_targets(encoder, readout) if readout.labels else None
    lengths = dict(zip((job.prompt for job in jobs), scorer.lengths(jobs), strict=True))
    problems = {
        prompt: context_problem(n, labels or completion_targets(encoder, prompt), config.context)
        for prompt, n in lengths.items()
    }
    rows = [f"row {row} ({problems[p]})" for row, p in plan.task.prompts.items() if problems[p]]
    print(
        f"Too long, and left out for all models: {len(rows):,}" + f": {listed(rows)}" * bool(rows)
    )
    jobs = [job for job in jobs if not problems[job.prompt]]
    scorer.longest = max((lengths[job.prompt] for job in jobs), default=1)
    if scorer.checkpoint.has_weights:
        jobs = pending(scorer, workspace.scoring.shelf(scorer, readout), jobs, readout)
    tokens = _tree_tokens(scorer, jobs)
    print(
        f"Work: {sum(len(job.variants) for job in jobs):,} variants not yet stored, about "
        f"{tokens:,} tree tokens, {2 * count_parameters(config, 'blocks') * tokens / 1e12:,.1f} TFLOP."
    )
    shape = (config, scorer.dtype, scorer.mesh)
    working = working_bytes(*shape, scorer.geometry(), scorer.longest)
    print(
        f"Memory for each device in {scorer.dtype}: {weight_bytes(*shape) / 1e9:.2f} GB of weights "
        f"and about {working / 1e9:.2f} GB to work in."
    )


def _tree_tokens(scorer: LocalScorer, jobs: Sequence[Job]) -> int:
    """Estimated from evenly spaced jobs."""
    sample, total, previous = jobs[:: max(len(jobs) // _SAMPLED_JOBS, 1)], 0, None
    for job in sample:
        trunk, *edited = scorer.encoder.encode_many([job.prompt.edited(e) for e in job.variants])
        total += len(trunk) - (0 if previous is None else shared_length(previous, trunk))
        total += sum(len(tokens) - shared_length(trunk, tokens) for tokens in edited)
        previous = trunk
    return total * len(jobs) // max(len(sample), 1)


def _print_remote(workspace: Workspace, scorer: RemoteScorer, plan: Plan, readout: Readout) -> None:
    prompt, budget = plan.jobs[0].prompt, workspace.settings.budget
    if prompt.system is not None:
        print(f"[system] {prompt.system}")
    print(f"[user] {prompt.user}")
    for label, spellings in zip(readout.labels, readout.spellings, strict=True):
        print(f"Tokens of {label!r}: {', '.join(repr(text) for text in spellings if text)}")
    quote = scorer.quote(plan.jobs, readout)
    price = (
        "no price is known (set api.input_price and api.output_price), so only calls are capped"
        if quote.usd is None
        else f"about ${quote.usd:,.4f}, under a cap of ${budget.max_usd:,.2f} (budget.max_usd)"
    )
    print(
        f"Quote: {quote.calls:,} calls ({quote.cached:,} more are cached), about "
        f"{quote.input_tokens:,} input and {quote.output_tokens:,} output tokens; {price}. "
        f"The cap on calls is {budget.max_calls:,} (budget.max_calls)."
    )
    if quote.calls > budget.max_calls or (quote.usd or 0) > budget.max_usd:
        print("That is over the cap: the run would stop early, and keep what it has.")
