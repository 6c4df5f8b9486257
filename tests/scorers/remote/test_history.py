"""`api.refresh` asks again and keeps the old replies, and each period is a model of its own."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support.api_rig import LABELS, answer, codes, jobs, odds, rows
from support.api_servers import error, log_odds

import jaxfid
from jaxfid.core.errors import JaxfidError


def shifted(by, version="m-1"):
    def respond(call):
        value = log_odds(call.user) + by
        reply = call.listing([("yes", -np.logaddexp(0, -value)), ("no", -np.logaddexp(0, value))])
        reply.body["model"] = version
        return reply

    return respond


def shifts(scores):
    return [
        round(odds(one) - log_odds(one.prompt.user), 6) if one.status == "ok" else None
        for one in scores
    ]


def test_each_refresh_asks_again_and_every_period_stays(rig):
    for by in range(3):  # The name stays the same, so only the period tells them apart.
        rig.server.respond = shifted(by)
        assert shifts(rig.run(jobs(4), refresh=True)) == [by] * 4
        assert shifts(rig.run(jobs(4))) == [by] * 4
        assert (len(rig.calls), rig.info.details["period"]) == (4 * (by + 1), by + 1)
    assert codes(rig.notes) == ["period"]
    assert [shifts(rig.run(jobs(4), period=one))[0] for one in (1, 2, 3)] == [0, 1, 2]
    # An ended period takes no reply of a later time.
    *_, extra = rig.run(jobs(5), period=1)
    assert extra.status == "unanswered" and "period 1 has ended" in extra.note
    assert len(rig.calls) == 12
    with pytest.raises(JaxfidError, match="has 3 periods"):
        rig.run(jobs(4), period=4)


def test_an_interrupted_refresh_is_carried_on(rig):
    rig.run(jobs(8))
    rig.server.respond = shifted(1)
    with pytest.raises(JaxfidError, match="max_calls"):
        rig.run(jobs(8), refresh=True, caps={"max_calls": 3})
    assert shifts(rig.run(jobs(8))) == [0] * 8
    assert (codes(rig.notes), rig.info.facts.period) == (["period"], 1)
    assert rig.scorer(refresh=True).quote(jobs(8), LABELS).calls == 5
    assert shifts(rig.run(jobs(8), refresh=True)) == [1] * 8
    assert (codes(rig.notes), len(rig.calls)) == (["refresh_resumed"], 16)
    assert rig.scorer(refresh=True).quote(jobs(8), LABELS).calls == 8


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_refresh_that_stops_at_its_second_model_pays_once_for_the_first(rig):
    def calls(most=100, **api):
        options, before = rig.options(**api), len(rig.calls)
        options["settings"] |= {"analyses": [], "budget.max_calls": most, "ablation.unit": "none"}
        with suppress(JaxfidError):
            jaxfid.compare(["openai:a", "openai:b"], rows(4), **options)
        return len(rig.calls) - before

    assert [calls(), calls(6, refresh=True), calls(refresh=True)] == [8, 6, 2]
    assert calls(refresh=True) == 8


def test_a_refresh_from_python_ends_with_its_call(rig):
    for calls, api in [(3, {}), (6, {"refresh": True}), (9, {"refresh": True}), (9, {})]:
        rig.score(rows(1), **api)
        assert len(rig.calls) == calls


def test_a_refresh_that_cannot_start_ends_no_period(rig):
    rig.run(jobs(2))
    rig.server.respond = lambda call: error(401, "No.")
    with pytest.raises(JaxfidError, match="Check the key"):
        rig.run(jobs(2), refresh=True)
    rig.server.respond = answer
    assert shifts(rig.run(jobs(3))) == [0] * 3 and rig.notes == []


def test_a_row_that_fails_does_not_bring_the_old_period_back(rig):
    rig.run(jobs(4))
    rig.server.respond = lambda call: error(403, "No") if "03" in call.user else shifted(1)(call)
    for refresh in (True, False):
        assert shifts(rig.run(jobs(4), refresh=refresh)) == [1, 1, 1, None]


def test_a_version_is_found_in_its_own_period(rig):
    rig.run(jobs(2))
    rig.server.respond = shifted(1, "m-2")
    rig.run(jobs(2), refresh=True)
    assert shifts(rig.run(jobs(2), version="m-1")) == [0, 0]


@pytest.mark.slow
def test_two_periods_are_compared_as_two_models(rig, cli):
    Path("rows.json").write_text(json.dumps([{"text": text} for text in rows(4)]))
    task = ("task=custom", "task.path=rows.json", "task.template={text}", "task.labels=[yes,no]")
    task += (f"api.base_url={rig.url}", "analyses=[]", "bootstrap.resamples=20")
    both = 'models=[{id:"openai:m",name:then,api:{period:1}},{id:"openai:m",name:now}]'
    cli(*task, "models=[openai:m]")
    rig.server.respond = shifted(1)
    assert "it has changed, by 2 prompts" in cli(*task, "models=[openai:m]", "api.refresh=2").text
    for more in (["api.refresh=true"], [], ["command=compare", "api.refresh=true"]):
        table = cli(*task, both, *more).table("prompts.parquet").set_index("model")["log_odds"]
        np.testing.assert_allclose(table["now"].to_numpy() - table["then"].to_numpy(), 1)
        assert len(rig.calls) == 12 + 4 + 12
