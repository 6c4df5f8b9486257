"""`command=check`: what a run of any kind would do and cost. Loads no weights, and calls no API."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from jaxfid.auditing.decision import FEWEST_TO_QUALIFY
from jaxfid.config.api import BudgetSettings
from jaxfid.core import Conversation, Job, Readout
from jaxfid.core.errors import JaxfidError, counted, listed
from jaxfid.data.copies import distinct_prompts
from jaxfid.data.plan import Plan
from jaxfid.data.tasks import Task
from jaxfid.engine.tree import shared_length
from jaxfid.models.sharding import active_parameters
from jaxfid.report.explanation import rounded_up
from jaxfid.report.folder import OutputFolder
from jaxfid.report.terminal import print_table
from jaxfid.report.text import plain
from jaxfid.run import Run, make_run, total
from jaxfid.scorers.hf.scorer import HfScorer
from jaxfid.scorers.local.base import CheckpointScorer
from jaxfid.scorers.local.earlier import outdated_prompts
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.targets import Targets, TargetsOf
from jaxfid.scorers.remote.budget import Quote
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.study.planning import Work
from jaxfid.study.sources import as_given, pending, started
from jaxfid.study.workspace import ApiSource, WeightsSource, Workspace

_SAMPLED_JOBS = 40
_SHOWN_SEGMENTS, _SHOWN_CHARACTERS = 20, 400
_SENTENCE, _SENTENCE_TOKENS = "This sentence stands in for one that a model has yet to write. ", 14
_RULES = {
    "whole": "Every spelling is scored whole; | stands between its tokens.",
    "one_token": "Only spellings of one token count. task.label_rule=whole adds the others.",
}


def main(workspace: Workspace, out: OutputFolder) -> None:
    run, quotes, covered = make_run(workspace), [], ""
    experiment = run.experiment()
    for work in run.plan(may_call=False):
        for name, prompts in work.prescored.items():
            print(f"{name}: {prompts:,} released prompts; nothing to score.")
        with suppress(JaxfidError):  # The store may not hold all of the text that is to be written.
            work = run.collector.generate(work, stored_only=True)
        if plan := work.plan:
            _print_plan(plan)
            task = plan.task
            while task.unwritten:
                quotes += _print_writing(run.workspace, task)
                text = _SENTENCE * max(task.settings.max_tokens // _SENTENCE_TOKENS, 1)
                task = task.with_written(dict.fromkeys(task.prompts, text.strip()))
            largest = plan if task is plan.task else run.planner.cut(task)
            jobs, covered = experiment.foreseen(largest) if experiment else (largest.jobs, "")
            quotes += _Scoring(run, work, largest.task).print_all(jobs)
    if quotes:
        _print_total(quotes, workspace.settings.budget)
    if covered:
        print(f"\n{covered}")
    run.workspace.raise_failures()


def _print_writing(workspace: Workspace, task: Task) -> list[Quote]:
    """The next text that is to be generated, and what it costs if an API writes it."""
    job = task.unwritten
    assert job is not None
    print(f"\n== {job.model} has yet to write each row's {job.kind}")
    print(f"All figures take it to be task.max_tokens={job.max_tokens} long.")
    author = workspace.author(job.model)
    if isinstance(author, ApiSource):
        return [_printed(author.scorer.quote_replies(list(job.prompts.values()), job.max_tokens))]
    if isinstance(author, WeightsSource):
        tokens = len(job.prompts) * job.max_tokens
        print(f"Work: up to {tokens:,} tokens, in {author.scorer.dtype}.")
    return []


@dataclass
class _Scoring:
    """One task on each model in turn. `task` has stand-ins for text that is yet to be written."""

    run: Run
    work: Work
    task: Task
    #: As in a run, a prompt that is too long for a local model is left out for the later ones.
    too_long: set[Conversation] = field(default_factory=set)

    def print_all(self, jobs: Sequence[Job]) -> list[Quote]:
        quotes, readout = [], self.work.readout
        for source, assigned in self.run.assign(self.work, jobs).items():
            print(f"\n== {source.name}")
            if source.entry and source.entry.notice:
                print(f"Note: {source.entry.notice}")
            try:
                if isinstance(source, WeightsSource):
                    self._print_weights(source, self._fitting(assigned))
                elif quote := source.quote(self._fitting(assigned), readout):
                    if isinstance(source, ApiSource):
                        first_token = source.scorer.reads_first_token(readout)
                        _print_request(self.work.jobs[0].prompt, readout, first_token)
                    quotes.append(_printed(quote))
            except JaxfidError as error:  # The other models are still worth seeing.
                self.run.workspace.failures[source.name] = error
                print("This model cannot run; the reason follows at the end.")
        if self.run.settings.target:
            _print_enough([self._row_key(job.prompt) for job in self._fitting(jobs)])
        if (searcher := self.run.collector.searcher(self.work)) and searcher.proposer:
            print(f"\n{searcher.proposer.name} proposes segments, by a gradient of each prompt.")
        return quotes

    def _print_weights(self, source: WeightsSource, jobs: list[Job]) -> None:
        scorer, readout = source.scorer, source.readout_for(self.work.readout)
        targets_of = cache(TargetsOf(scorer.encoder, readout))
        reasons = scorer.rejections(as_given(scorer, jobs, readout), readout)
        rejected = {job.prompt: why for job, why in zip(jobs, reasons, strict=True) if why}
        self._print_rows("Left out for this model", rejected)
        if not (jobs := [job for job in jobs if job.prompt not in rejected]):
            raise JaxfidError(next(iter(rejected.values()), "No row is left for it") + ".")
        shown = self.work.jobs[0].prompt
        _print_prompt(scorer, jobs[0].prompt if shown in rejected else shown, readout)

        counts, context = scorer.lengths(as_given(scorer, jobs, readout)), scorer.config.context
        lengths = dict(zip((job.prompt for job in jobs), counts, strict=True))
        too_long = {
            prompt: why
            for prompt, length in lengths.items()
            if (why := targets_of(started(prompt, readout)).context_problem(length, context))
        }
        self._print_rows("Too long, and left out for all models", too_long)
        self.too_long.update(too_long)
        jobs = self._fitting(jobs)
        longest = max((lengths[job.prompt] for job in jobs), default=1)
        if not too_long:
            print(f"No row is too long: {longest:,} tokens at most, in a context of {context:,}.")

        if isinstance(scorer, LocalScorer):
            scorer.longest = longest
            _print_work(scorer, jobs, readout, targets_of)
        elif isinstance(scorer, HfScorer):
            scorer.check()
            variants = sum(len(job.variants) for job in jobs)
            print(f"Work: up to {variants:,} variants, by transformers in {scorer.dtype}.")

    def _print_rows(self, heading: str, reasons: Mapping[Conversation, str]) -> None:
        whys = {self._row_key(prompt): why for prompt, why in reasons.items()}
        rows = [
            f"row {self.task.row_name(row)} ({why})"
            for row, prompt in self.task.prompts.items()
            if (why := whys.get(self._row_key(prompt)))
        ]
        if rows:
            print(f"{heading}: {len(rows):,}: {listed(rows)}.")

    def _fitting(self, jobs: Sequence[Job]) -> list[Job]:
        return [job for job in jobs if job.prompt not in self.too_long]

    def _row_key(self, prompt: Conversation) -> Conversation:
        """What a row's conversations share. It has several where system prompts are tried."""
        return prompt.with_system("") if self.run.settings.system_prompts.enabled else prompt


def _print_enough(prompts: Sequence[Conversation]) -> None:
    if (distinct := len(set(distinct_prompts(prompts)))) < FEWEST_TO_QUALIFY:
        print(
            f"\nA verdict needs {FEWEST_PROMPTS} distinct prompts, and a yes needs "
            f"{FEWEST_TO_QUALIFY}. With near-copies as one, there are {distinct}."
        )


# A model with weights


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


def _print_work(
    scorer: LocalScorer,
    jobs: Sequence[Job],
    readout: Readout,
    targets_of: Callable[[Conversation], Targets],
) -> None:
    memory = scorer.memory()
    if scorer.checkpoint.has_weights or scorer.checkpoint.has_pickles:
        scorer.check_tensors()
    if scorer.checkpoint.has_weights:
        stored = scorer.store.scores(scorer.fingerprint(), readout)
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


# A model behind an API


def _print_request(prompt: Conversation, readout: Readout, by_first_token: bool) -> None:
    for tool in prompt.tools:
        print(f"[tool definition] {tool.text}")
    for message in prompt.messages:
        print(f"[{message.role}]", message.shown)
    if prompt.prefill:
        print(f"[assistant] {prompt.prefill}▮")
    if readout.options or readout.by_token or not by_first_token:
        return
    for label, spellings in zip(readout.labels, readout.spellings, strict=True):
        print(f"Tokens that count as {label!r}: {', '.join(repr(s) for s in spellings if s)}")
    print("Only a run shows whether each label is one token there, and each prompt short enough.")


def _printed(quote: Quote) -> Quote:
    price = "no price is known (set api.input_price and api.output_price), so only calls are capped"
    print(
        f"Quote: {quote.calls:,} calls ({quote.cached:,} more are cached), about "
        f"{quote.input_tokens:,} input and {quote.output_tokens:,} output tokens; "
        f"{_dollars(quote) or price}."
    )
    if quote.note:
        print(quote.note)
    return quote


def _print_total(quotes: Sequence[Quote], budget: BudgetSettings) -> None:
    """All models and tasks of a run share one budget."""
    whole, priced = total(quotes), total([quote for quote in quotes if quote.usd is not None])
    cost = ""
    if priced.usd is not None:
        cost = f", {_dollars(priced)}" + (" where a price is known" if whole.usd is None else "")
    print(
        f"\nIn all: {whole.calls:,} calls{cost}. The caps are budget.max_calls={budget.max_calls} "
        f"and budget.max_usd={budget.max_usd:g}."
    )
    if whole.calls > budget.max_calls or (priced.usd or 0) > budget.max_usd:
        print("That is over a cap: raise it, or score less with task.limit or ablation.sample.")


def _dollars(quote: Quote) -> str:
    if quote.usd is None:
        return ""
    most = "" if quote.most_usd is None else f", and at most {rounded_up(quote.most_usd, 4)}"
    return f"about ${quote.usd:,.4f}{most}"


# The task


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
    row, prompt = next(iter(task.prompts.items()))
    if prompt.options:
        options = list(map(_shortened, prompt.options))
        print(f"Options of row {task.row_name(row)}: {listed(options)}")
    if prompt.completion and (spans := task.response_spans.get(row)):
        sentences = [_shortened(prompt.completion[start:end]) for start, end in spans]
        print(f"Sentences of the response of row {task.row_name(row)}: {listed(sentences)}")
    if len(plan.segments):
        _print_segments(plan, plan.segments["row"].iloc[0])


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
