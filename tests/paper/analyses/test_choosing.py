"""Which analyses a run gets beside those that it names."""

from dataclasses import replace

import pytest
from support.studies import invented

from jaxfid.paper.analyses import chosen, due
from jaxfid.signals.gradients import PATCHING


@pytest.mark.parametrize(
    ("asked", "repeats", "patched", "given"),
    [
        ([], False, True, set()),
        ([], True, True, {"self_agreement"}),
        (["cka"], False, False, {"cka"}),
        (["cka"], True, True, {"cka", "patching", "self_agreement"}),
        (["self_agreement"], False, False, {"self_agreement"}),
    ],
)
def test_repeats_and_signals_bring_their_analyses(asked, repeats, patched, given):
    # A third model is behind an API, and was called twice.
    study = replace(invented(models=2 + repeats).study, signals=(PATCHING,) * patched)
    assert {one.name for one in due(chosen(asked), study)} == given
