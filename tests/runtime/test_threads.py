"""Work that is shared among threads."""

import threading

import pandas as pd
import pytest
from support.studies import invented
from threadpoolctl import threadpool_info, threadpool_limits

from jaxfid.runtime.host import side_by_side
from jaxfid.study import fidelity


def blas_threads():
    return {one["num_threads"] for one in threadpool_info() if one["user_api"] == "blas"}


def test_two_items_run_at_once_and_blas_gets_its_threads_back():
    both = threading.Barrier(2, timeout=30)

    def met(item):
        both.wait()
        return item, blas_threads()

    with threadpool_limits(2, "blas"):
        if blas_threads() != {2}:
            pytest.skip("This BLAS does not let its threads be set.")
        assert side_by_side(met, "ab") == [("a", {1}), ("b", {1})]
        with pytest.raises(ZeroDivisionError):
            side_by_side(lambda item: 1 / item, [1, 0])
        assert blas_threads() == {2}


def test_threads_give_the_same_fidelity(monkeypatch):
    in_turn = invented().table
    monkeypatch.setattr(fidelity, "_WORTH_THREADS", 0)
    with threadpool_limits(2, "blas"):
        at_once = invented().table
    assert in_turn["bounded"].notna().any()
    pd.testing.assert_frame_equal(at_once, in_turn, rtol=1e-12, atol=1e-12)
