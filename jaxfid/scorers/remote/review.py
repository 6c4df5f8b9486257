"""Looks through the stored replies: for those to ask for again, and for what a period holds."""

from collections.abc import Iterator, Sequence

from jaxfid.core import Job
from jaxfid.scorers.remote.asker import Asker
from jaxfid.scorers.remote.cache import served_by
from jaxfid.scorers.remote.questions import Calls
from jaxfid.scorers.remote.truncation import cut_prompts
from jaxfid.scorers.remote.wire import Request, Response


def unanswered(asker: Asker, calls: Calls) -> list[Request]:
    return [one for one, reply in _stored(asker, calls) if asker.questions.problem(one, reply)]


def cut_short(
    asker: Asker, jobs: Sequence[Job], calls: Calls, control: int | None
) -> list[Request]:
    counts: dict[str, int] = {}
    for request, reply in _stored(asker, calls):
        if reply.status == 200 and (count := asker.endpoint.provider.tokens_read(reply.body)):
            counts |= {prompt.key(edit): count for prompt, edit in calls.get(request.key, [])}
    cut = cut_prompts(jobs, counts, control)
    return [
        request
        for cases in calls.values()
        if any(case.prompt in cut for case in cases)
        for request in asker.questions.draws(cases[0])
    ]


def outdated(asker: Asker, calls: Calls) -> list[Request]:
    """Those of another version than the newest reply's, or pinned otherwise than the shelf."""
    answered = [
        (request, (served_by(reply).version, reply.pinned))
        for request, reply in _stored(asker, calls)
        if not asker.questions.problem(request, reply)
    ]
    if len({source for _, source in answered}) < 2:
        return []
    _, (newest, _) = max(answered, key=lambda pair: asker.endpoint.cache.arrival(pair[0].key))
    current = (newest, asker.pins.names)
    return [request for request, source in answered if source != current]


def held(asker: Asker, jobs: Sequence[Job], version: str | None) -> int:
    """The variants that have a reply, of `version` if one is given. Rows that have ever failed
    are not counted, so that a few of those do not tell against a whole period."""
    cache = asker.endpoint.cache
    sound = [job for job in jobs if f"failed:{job.prompt.key()}" not in cache]
    keys = filter(cache.__contains__, asker.questions.calls(sound))
    return sum(not version or served_by(cache.response(key)).version == version for key in keys)


def _stored(asker: Asker, calls: Calls) -> Iterator[tuple[Request, Response]]:
    cache = asker.endpoint.cache
    for cases in calls.values():
        for request in asker.questions.draws(cases[0]):
            if request.key in cache:
                yield request, cache.response(request.key)
