"""The progress of a gradient. Its values are tested with the engine."""

import pytest
from support.parity import scorer_of

from jaxfid import Prompt, Readout
from jaxfid.core import log_odds_of
from jaxfid.scorers.local import tracing


@pytest.mark.parametrize("long", [False, True])
def test_only_a_long_pass_shows_its_layers(long, tiny_models, tmp_path, monkeypatch, capsys):
    counts, update = [], tracing.tqdm.update
    monkeypatch.setattr(tracing.tqdm, "update", lambda bar: counts.append(bar.n) or update(bar))
    monkeypatch.setattr(tracing, "_LONG_SECONDS", 0)
    monkeypatch.setattr(tracing, "_LONG_TOKENS", 2 if long else 1000)
    scorer = scorer_of(tiny_models[0], tmp_path)
    trace = scorer.tracer(Readout(("true", "false")), log_odds_of)(Prompt(None, "Is it?"))
    assert trace.first_order.embedding.any()
    assert counts == (list(range(2 * len(scorer.config.layers) - 1)) if long else [])
    assert ("A gradient of" in capsys.readouterr().err) == long
