"""Shares the cores among independent pieces of array work."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import ThreadpoolController

#: Beyond this, threads mostly wait for the interpreter, and each holds arrays of its own.
_MOST_THREADS = 4

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """As `map`. BLAS has a share of its threads meanwhile, since those spin between products."""
    blas = ThreadpoolController().select(user_api="blas")
    cores = min((one["num_threads"] for one in blas.info()), default=os.cpu_count() or 1)
    threads = max(min(cores, len(items), _MOST_THREADS), 1)
    with blas.limit(limits=cores // threads), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
