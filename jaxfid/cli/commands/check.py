"""`command=check`: what a run would do and cost. Loads no weights, and calls no API."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from jaxfid.auditing.decision import FEWEST_TO_QUALIFY
from jaxfid.config.api import BudgetSettings
from jaxfid.core import Conversation, Job, Readout
from jaxfid.core.errors import JaxfidError, counted, listed
from jaxfid.data.copies import distinct_prompts
from jaxfid.data.plan import Plan, make_plan
from jaxfid.data.tasks import Task
from jaxfid.engine.tree import shared_length
from jaxfid.models.sharding import active_parameters
from jaxfid.report.folder import OutputFolder
from jaxfid.report.terminal import print_table
from jaxfid.report.text import plain
from jaxfid.run import ExplainRun, Run
from jaxfid.scorers.hf.scorer import HfScorer
from jaxfid.scorers.local.base import CheckpointScorer
from jaxfid.scorers.local.earlier import outdated_prompts
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.targets import Targets, TargetsOf
from jaxfid.scorers.remote.budget import Quote
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.study.sources import Source, as_given, pending, started
from jaxfid.study.workspace import ApiSource, WeightsSource, Workspace

_SAMPLED_JOBS = 40
_SHOWN_SEGMENTS, _SHOWN_CHARACTERS = 20, 400
_SENTENCE, _SENTENCE_TOKENS = "This sentence stands in for one that a model has yet to write. ", 14
_RULES = {
    "whole": "Every spelling is scored whole; | stands between its tokens.",
    "one_token": "Only spellings of one token count. task.label_rule=whole adds the others.",
}


def of_run(workspace: Workspace, out: OutputFolder) -> None:
    _check(Run(workspace))


def of_explanation(workspace: Workspace, out: OutputFolder) -> None:
    _check(ExplainRun(workspace, may_write=False))


def _check(run: Run) -> None:
    workspace, quotes, covered = run.workspace, [], ""
    experiment = run.experiment()
    for work in run.plan():
        for name, prompts in work.prescored.items():
            print(f"{name}: {prompts:,} released prompts; nothing to score.")
        with suppress(JaxfidError):  # The store may not hold all of the text that is to be written.
            work = run.collector.generate(work, stored_only=True)
        if plan := work.plan:
            _print_plan(plan)
            quotes += _print_writing(workspace, plan.task)
            shown, plan = plan.jobs[0].prompt, _at_its_largest(plan)
            jobs, covered = experiment.foreseen(plan) if experiment else (plan.jobs, "")
            searcher = run.collector.searcher(work)
            sources = [searcher.explained] if searcher else list(workspace.sources.values())
            quotes += _print_models(workspace, sources, plan, jobs, work.readout, shown)
            if searcher and searcher.proposer:
                print(
                    f"\n{searcher.proposer.name} proposes segments, by a gradient of each prompt."
                )
    if quotes:
        _print_total(quotes, workspace.settings.budget)
    if covered:
        print(f"\n{covered}")
    workspace.raise_failures()


def _print_writing(workspace: Workspace, task: Task) -> list[Quote]:
    """The texts that are yet to be generated, and what they cost where an API writes them."""
    quotes = []
    while job := task.unwritten:
        print(f"\n== {job.model} has yet to write each row's {job.kind}")
        print(f"All figures take it to be task.max_tokens={job.max_tokens} long.")
        author = workspace.author(job.model)
        if isinstance(author, WeightsSource):
            tokens = len(job.prompts) * job.max_tokens
            print(f"Work: up to {tokens:,} tokens, in {author.scorer.dtype}.")
        elif isinstance(author, ApiSource):
            quotes.append(author.scorer.quote_replies(list(job.prompts.values()), job.max_tokens))
            _print_quote(quotes[-1])
        task = _with_stand_in(task)
    return quotes


def _print_models(
    workspace: Workspace,
    sources: Sequence[Source],
    plan: Plan,
    jobs: list[Job],
    readout: Readout,
    shown: Conversation,
) -> list[Quote]:
    """In the order of a run, where a prompt too long for a local model is never paid for."""
    quotes = []
    for source in sorted(sources, key=lambda source: not source.local):
        print(f"\n== {source.name}")
        if source.entry and source.entry.notice:
            print(f"Note: {source.entry.notice}")
        try:
            if isinstance(source, WeightsSource):
                scorer = source.scorer
                rejected = _rejected(workspace, scorer, plan, jobs, readout)
                readable = [job for job in jobs if job.prompt not in rejected]
                if not readable:
                    raise JaxfidError(next(iter(rejected.values())) + ".")
                _print_prompt(scorer, readable[0].prompt if shown in rejected else shown, readout)
                targets_of = cache(TargetsOf(scorer.encoder, readout))
                readable = _fitting(workspace, scorer, plan, readable, readout, targets_of)
                kept = {*rejected, *(job.prompt for job in readable)}
                jobs = [job for job in jobs if job.prompt in kept]
                if isinstance(scorer, HfScorer):
                    scorer.check()
                    variants = sum(len(job.variants) for job in readable)
                    print(f"Work: up to {variants:,} variants, by transformers in {scorer.dtype}.")
                elif isinstance(scorer, LocalScorer):
                    _print_work(workspace, scorer, readable, readout, targets_of)
            elif quote := source.quote(jobs, readout):
                if isinstance(source, ApiSource):
                    _print_request(shown, readout, source.scorer.reads_first_token(readout))
                _print_quote(quote)
                quotes.append(quote)
        except JaxfidError as error:  # The other models are still worth seeing.
            workspace.failures[source.name] = error
            print("This model cannot run; the reason follows at the end.")
    if workspace.settings.target:
        _print_enough([_row_of(workspace, job.prompt) for job in jobs])
    return quotes


def _print_enough(prompts: Sequence[Conversation]) -> None:
    if (distinct := len(set(distinct_prompts(prompts)))) < FEWEST_TO_QUALIFY:
        print(
            f"\nA verdict needs {FEWEST_PROMPTS} distinct prompts, and a yes needs "
            f"{FEWEST_TO_QUALIFY}. With near-copies as one, there are {distinct}."
        )


def _rejected(
    workspace: Workspace, scorer: CheckpointScorer, plan: Plan, jobs: list[Job], readout: Readout
) -> dict[Conversation, str]:
    """Names the rows that its template or its tokenizer rejects, and returns the reasons."""
    reasons = scorer.rejections(as_given(scorer, jobs, readout), readout)
    rejected = {job.prompt: why for job, why in zip(jobs, reasons, strict=True) if why}
    whys = {_row_of(workspace, prompt): why for prompt, why in rejected.items()}
    rows = [
        f"row {plan.task.row_name(row)} ({why})"
        for row, prompt in plan.task.prompts.items()
        if (why := whys.get(_row_of(workspace, prompt)))
    ]
    if rows:
        print(f"Left out for this model: {len(rows):,}: {listed(rows, 3)}.")
    return rejected


def _print_prompt(scorer: CheckpointScorer, prompt: Conversation, readout: Readout) -> None:
    asked = TargetsOf(scorer.encoder, readout).asked(started(prompt, readout))
    print(scorer.encoder.format.render(asked).text + "▮")
    info = scorer.describe(readout)
    for label, tokens in info.facts.label_tokens.items():
        print(f"Tokens of {label!r}: {', '.join(map(repr, tokens))}")
    if rule := info.facts.label_rule:
        print(_RULES[rule])
    for note in info.notes:
        print(f"Note: {note}.")


def _fitting(
    workspace: Workspace,
    scorer: CheckpointScorer,
    plan: Plan,
    jobs: Sequence[Job],
    readout: Readout,
    targets_of: Callable[[Conversation], Targets],
) -> list[Job]:
    """Names the rows that overflow the model's context, and returns the others."""
    context = scorer.config.context
    counts = scorer.lengths(as_given(scorer, jobs, readout))
    lengths = dict(zip((job.prompt for job in jobs), counts, strict=True))
    problems = {
        prompt: targets_of(started(prompt, readout)).context_problem(length, context)
        for prompt, length in lengths.items()
    }
    # A row is left out if it is too long under any system prompt.
    refused = {_row_of(workspace, prompt): why for prompt, why in problems.items() if why}
    whys = {
        row: refused.get(_row_of(workspace, prompt)) for row, prompt in plan.task.prompts.items()
    }
    rows = [f"row {plan.task.row_name(row)} ({why})" for row, why in whys.items() if why]
    jobs = [job for job in jobs if not problems[job.prompt]]
    longest = max((lengths[job.prompt] for job in jobs), default=1)
    if isinstance(scorer, LocalScorer):
        scorer.longest = longest
    if rows:
        print(f"Too long, and left out for all models: {len(rows):,}: {listed(rows)}.")
    elif jobs:
        print(f"No row is too long: {longest:,} tokens at most, in a context of {context:,}.")
    return jobs


def _row_of(workspace: Workspace, prompt: Conversation) -> Conversation:
    """What a row's conversations have in common. It has several where system prompts are tried."""
    return prompt.with_system("") if workspace.settings.system_prompts.enabled else prompt


def _print_work(
    workspace: Workspace,
    scorer: LocalScorer,
    jobs: Sequence[Job],
    readout: Readout,
    targets_of: Callable[[Conversation], Targets],
) -> None:
    memory = scorer.memory()
    if scorer.checkpoint.has_weights or scorer.checkpoint.has_pickles:
        scorer.check_tensors()
    if scorer.checkpoint.has_weights:
        stored = workspace.store.scores(scorer.fingerprint(), readout)
        stored.outdated = outdated_prompts(stored, jobs, readout)
        jobs = pending(scorer, stored, jobs, readout)
    jobs = as_given(scorer, jobs, readout)
    replies = sum((len(targets_of(job.prompt).steps) - 1) * len(job.variants) for job in jobs)
    tokens = _tree_tokens(scorer, jobs) + replies
    operations = 2 * active_parameters(scorer.config) * tokens
    print(
        f"Work: {sum(len(job.variants) for job in jobs):,} variants to score, about {tokens:,} "
        f"tokens once prefixes are shared, {operations / 1e12:,.2f} TFLOP."
    )
    print(
        f"Memory for each device: {memory.weights / 1e9:.2f} GB of weights in {memory.dtype} and "
        f"about {memory.working / 1e9:.2f} GB to work in; {memory.free / 1e9:.1f} GB is free."
    )


def _tree_tokens(scorer: LocalScorer, jobs: Sequence[Job]) -> int:
    """Estimated from evenly spaced jobs."""
    sample, total, previous = jobs[:: max(len(jobs) // _SAMPLED_JOBS, 1)], 0, None
    for job in sample:
        encoded = scorer.encoder.encode_each([job.prompt.edited(e) for e in job.variants])
        trunk, *edited = (tokens for tokens in encoded if not isinstance(tokens, str))
        total += len(trunk) - (0 if previous is None else shared_length(previous, trunk))
        total += sum(len(tokens) - shared_length(trunk, tokens) for tokens in edited)
        previous = trunk
    return total * len(jobs) // max(len(sample), 1)


def _print_request(prompt: Conversation, readout: Readout, by_first_token: bool) -> None:
    _print_messages(prompt)
    if readout.options or readout.by_token or not by_first_token:
        return
    for label, spellings in zip(readout.labels, readout.spellings, strict=True):
        print(f"Tokens that count as {label!r}: {', '.join(repr(s) for s in spellings if s)}")
    print("Only a run shows whether each label is one token there, and each prompt short enough.")


def _print_quote(quote: Quote) -> None:
    price = (
        "no price is known (set api.input_price and api.output_price), so only calls are capped"
        if quote.usd is None
        else f"about ${quote.usd:,.4f}, and at most ${quote.most_usd:,.4f}"
    )
    print(
        f"Quote: {quote.calls:,} calls ({quote.cached:,} more are cached), about "
        f"{quote.input_tokens:,} input and {quote.output_tokens:,} output tokens; {price}."
    )
    if quote.note:
        print(quote.note)


def _print_total(quotes: Sequence[Quote], budget: BudgetSettings) -> None:
    """All models and tasks of a run share one budget."""
    calls, usd = sum(quote.calls for quote in quotes), sum(quote.usd or 0 for quote in quotes)
    prices = [quote.usd is not None for quote in quotes]
    cost = f", about ${usd:,.4f}" if any(prices) else ""
    if any(prices) and not all(prices):
        cost += " where a price is known"
    print(
        f"\nIn all: {calls:,} calls{cost}. The caps are budget.max_calls={budget.max_calls} and "
        f"budget.max_usd={budget.max_usd:g}."
    )
    if calls > budget.max_calls or usd > budget.max_usd:
        print("That is over a cap: raise it, or score less with task.limit or ablation.sample.")


# The task: its segments, and a conversation as it is sent


def _print_plan(plan: Plan) -> None:
    task = plan.task
    sizes = f"{counted(len(task.prompts), 'prompt')}, {counted(len(plan.segments), 'segment')}"
    if plan.ablation.method == "subsets":
        sizes += f", deleted in {counted(len(plan.design.variants), 'subset')}"
    if plan.ablation.method == "search":
        sizes += ". The figures are the most that a search could take, with nothing stored"
    if "reasoning" in task.to_write:
        sizes += ", before any reasoning is written"
    print(f"{task.settings.name}: {sizes}")
    for note in task.notes:
        print(f"Note: {note}")
    if task.skipped:
        rows = [f"row {task.row_name(row)} ({why})" for row, why in task.skipped.items()]
        print("Skipped:", listed(rows))
    row = next(iter(task.prompts))
    _print_reply(plan, row)
    if len(plan.segments):
        _print_segments(plan, plan.segments["row"].iloc[0])


def _print_messages(prompt: Conversation) -> None:
    for tool in prompt.tools:
        print(f"[tool definition] {tool.text}")
    for message in prompt.messages:
        calls = [f"→ {call.name}({call.arguments})" for call in message.tool_calls]
        print(f"[{message.role}]", *filter(None, [message.text, *calls]))
    if prompt.prefill:
        print(f"[assistant] {prompt.prefill}▮")


def _with_stand_in(task: Task) -> Task:
    """With a text of the greatest length in place of the next one that is to be generated."""
    text = _SENTENCE * max(task.settings.max_tokens // _SENTENCE_TOKENS, 1)
    return task.with_written(dict.fromkeys(task.prompts, text.strip()))


def _at_its_largest(plan: Plan) -> Plan:
    task = plan.task
    while task.unwritten:
        task = _with_stand_in(task)
    return plan if task is plan.task else make_plan(task, plan.ablation)


def _print_reply(plan: Plan, row: int) -> None:
    task, name = plan.task, plan.task.row_name(row)
    prompt = task.prompts[row]
    if prompt.options:
        print(f"Options of row {name}: {listed(list(map(_shortened, prompt.options)))}")
    if prompt.completion and (spans := task.response_spans.get(row)):
        sentences = [_shortened(prompt.completion[start:end]) for start, end in spans]
        print(f"Sentences of the response of row {name}: {listed(sentences)}")


def _print_segments(plan: Plan, row: int) -> None:
    segments = plan.segments[plan.segments["row"] == row]
    lines = [
        {
            "turn": segment.turn,
            "role": segment.role,
            "field": segment.field,
            **({"block": plain(segment.block) or ""} if "block" in segments else {}),
            "span": f"{segment.start}-{segment.end}",
            "text": _shortened(segment.text),
        }
        for segment in segments.head(_SHOWN_SEGMENTS).fillna({"field": ""}).itertuples()
    ]
    title = f"Segments of row {plan.task.row_name(row)} ({len(lines)} of {len(segments)})"
    print_table(title, lines, texts=len(lines[0]))


def _shortened(text: str) -> str:
    rest = len(text) - _SHOWN_CHARACTERS
    return repr(text) if rest <= 0 else f"{text[:_SHOWN_CHARACTERS]!r} and {rest:,} more characters"
