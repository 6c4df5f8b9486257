"""Takes several chunks through the layers at once, each on a thread of its own.

XLA splits every operation over a CPU's cores, which then spend much of their time waiting for each
other. But a layer of one chunk needs only the same layer of the chunk before. So the chunks can
follow one another a layer apart, and each core has work of its own.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from typing import Any, TypeVar

import jax

Item = TypeVar("Item")
Result = TypeVar("Result")

#: Given an item and each state that the one before hands on, hands on as many of its own.
Step = Callable[[Item, Iterable[Any], Callable[[Any], None]], Result]


def in_lanes(
    step: Step[Item, Result], items: Iterator[Item], states: list[Any], lanes: int
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result, in order. `states` are those before the first."""
    if lanes > 1:
        yield from _on_threads(step, items, states, lanes)
        return
    # Devices that work together must be sent their programs in one order, so by one thread.
    item = next(items, None)
    while item is not None:
        before, states = states, []
        result = step(item, before, states.append)
        # The next item is made now, while the device has the most work waiting.
        running, item = item, next(items, None)
        yield running, result
        del before, result


def _on_threads(
    step: Step[Item, Result], items: Iterator[Item], states: list[Any], lanes: int
) -> Iterator[tuple[Item, Result]]:
    abandoned = Event()

    def received(queue: SimpleQueue[Any]) -> Iterator[Any]:
        for _ in states:
            if (state := queue.get()) is abandoned or abandoned.is_set():
                raise CancelledError
            yield state

    def run(item: Item, before: Iterable[Any], onward: SimpleQueue[Any]) -> Result:
        try:
            # Waiting keeps a lane from taking all the room in XLA's queue.
            return step(item, before, lambda state: onward.put(jax.block_until_ready(state)))
        finally:
            onward.put(abandoned)  # After a failure, the next item must not wait for ever.

    onward: SimpleQueue[Any] = SimpleQueue()
    for state in states:
        onward.put(state)
    running: deque[tuple[Item, Future[Result]]] = deque()
    with ThreadPoolExecutor(lanes, "lane") as pool:
        try:
            for item in items:
                before, onward = received(onward), SimpleQueue()
                running.append((item, pool.submit(run, item, before, onward)))
                if len(running) > lanes:
                    yield running[0][0], running.popleft()[1].result()
            while running:
                yield running[0][0], running.popleft()[1].result()
        finally:
            abandoned.set()
