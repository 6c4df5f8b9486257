"""Made-up models for `ApiServer.respond`, whose true probabilities a test knows.

server.respond = in_json(QUEUES)       # {"queue": "..."}, with log-probabilities if asked
server.respond = text_alone(QUEUES)    # prose or a tool call; refuses log-probabilities
"""

import json
import math
import random
import re
import threading
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from support.api_servers import Call, Reply, error

QUEUES = ("Billing", "Account Access", "Account Closure", "Technical Support", "Feature Request")
_MANNERS = ("{}", "{}.", "**{}**", "The customer wrote in. Answer: {}", "<think>Hm.</think>\n{}")

#: Every reply that a model can give, as its tokens, with its probability.
Replies = Mapping[tuple[str, ...], float]


def chances(text: str, labels: Sequence[str], scale: float = 1.0) -> dict[str, float]:
    """Each word of a message moves each label's logit, so ablations differ."""
    logits = [
        scale
        * sum(zlib.crc32(f"{word} {label}".encode()) % 201 - 100 for word in text.split())
        / 200
        for label in labels
    ]
    weights = [math.exp(logit - max(logits)) for logit in logits]
    return {label: weight / sum(weights) for label, weight in zip(labels, weights, strict=True)}


def words(text: str) -> tuple[str, ...]:
    """As tokens."""
    return tuple(re.findall(r" ?\w+| ?[^\w\s]+|\s", text))


class Dice:
    """The same draws for the same calls, in whatever order they come."""

    def __init__(self, seed: int = 0) -> None:
        self._seed, self._counts, self._lock = seed, Counter(), threading.Lock()

    def of(self, call: Call) -> random.Random:
        with self._lock:
            self._counts[call.user] += 1
            return random.Random(f"{self._seed} {self._counts[call.user]} {call.user}")


def listed_along(call: Call, replies: Replies, path: Sequence[str]) -> Reply:
    """The reply `path`, with the likeliest next tokens at each step."""
    steps = []
    for at, token in enumerate(path):
        following = defaultdict(float)
        for tokens, chance in replies.items():
            if tokens[:at] == tuple(path[:at]):
                following[tokens[at] if at < len(tokens) else ""] += chance
        total = sum(following.values())
        values = {one: math.log(chance / total) for one, chance in following.items()}
        top = sorted(values.items(), key=lambda item: -item[1])[: call.top_k]
        steps.append((token, values[token], top))
    return call.along(steps)


def speaking(replies_to: Callable[[Call], Replies], seed: int = 0) -> Callable[[Call], Reply]:
    dice = Dice(seed)

    def respond(call: Call) -> Reply:
        replies = replies_to(call)
        paths = dice.of(call).choices(list(replies), list(replies.values()), k=call.choices)
        if call.top_k:
            return listed_along(call, replies, paths[0])
        return call.several([call.text("".join(path)) for path in paths])

    return respond


def in_json(labels: Sequence[str], field: str = "queue") -> Callable[[Call], Reply]:
    return speaking(
        lambda call: {
            words(json.dumps({field: label})): chance
            for label, chance in chances(call.user, labels).items()
        }
    )


def text_alone(labels: Sequence[str], seed: int = 0, tokens: int = 1) -> Callable[[Call], Reply]:
    """Offered a tool, it calls the first with the label as `queue`. Each reply bills `tokens`."""
    dice = Dice(seed)

    def respond(call: Call) -> Reply:
        if call.top_k:
            return error(403, "You are not allowed to request logprobs from this model")
        generator, own = dice.of(call), chances(call.user, labels)
        drawn = generator.choices(labels, list(own.values()), k=call.choices)
        if "tools" in call.body:
            name = re.search(r'"name": "(\w+)"', json.dumps(call.body["tools"]))[1]
            replies = [call.tool_call(name, {"queue": label}) for label in drawn]
        else:
            replies = [call.text(generator.choice(_MANNERS).format(label)) for label in drawn]
        return call.several(replies, tokens)

    return respond
