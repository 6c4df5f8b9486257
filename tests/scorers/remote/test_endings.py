"""Every call and every run ends, and says what it waited for and what it spent."""

import json
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support.api_rig import LABELS, all_sdks, answer, jobs, rows
from support.api_servers import Reply

from jaxfid.core.errors import JaxfidError
from jaxfid.report import folder

MAIN = """
import signal
from jaxfid.cli.entry import main
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


def command(rig, count=4):
    Path("rows.json").write_text(json.dumps([{"text": text} for text in rows(count)]))
    task = ["task=custom", "task.path=rows.json", "task.template={text}", "task.labels=[yes,no]"]
    return [*task, f"api.base_url={rig.url}", "models=[openai:m]", "analyses=[]", "out=results"]


@all_sdks
@pytest.mark.parametrize("keeps_alive", [False, True])
def test_a_call_has_one_deadline_however_the_server_stalls(rig, keeps_alive):
    rig.run(jobs(1))  # The SDK is imported.
    rig.server.respond = lambda call: (
        Reply(None, endless=True) if keeps_alive else rig.server.hang()
    )
    started = time.monotonic()
    with pytest.raises(JaxfidError, match=r"within api\.timeout=0\.3 s.*Raise api\.timeout"):
        rig.run(jobs(5), timeout=0.3)
    assert time.monotonic() - started < 10
    assert rig.budget.spend()["total"]["calls"] == 3  # Twice, and a control call.


def test_slow_replies_stop_the_model_though_a_control_call_is_quick(rig):
    rig.server.respond = lambda call: answer(call) if "hello" in call.user else rig.server.hang()
    with pytest.raises(JaxfidError, match=r"3 calls have ended so.*api\.timeout"):
        rig.run(jobs(50), timeout=0.5)
    assert len(rig.calls) <= 4


def test_replies_that_turn_slow_midway_are_not_billed_again_and_again(rig):
    rig.server.respond = lambda call: answer(call) if call.number < 5 else rig.server.hang()
    with pytest.raises(JaxfidError, match=r"api\.timeout"):
        rig.run(jobs(50), timeout=1.0, concurrency=4)
    assert len(rig.calls) <= 5 + 4 + 2
    assert rig.scorer().quote(jobs(50), LABELS).cached == 5


def test_one_slow_row_costs_that_row_and_two_tries(rig):
    rig.server.respond = lambda call: rig.server.hang() if "03" in call.user else answer(call)
    scores = rig.run(jobs(6), timeout=1.0)
    assert [score.status for score in scores] == ["ok"] * 3 + ["failed"] + ["ok"] * 2
    assert "api.timeout" in scores[3].note and sum("03" in call.user for call in rig.calls) == 2


@pytest.mark.slow
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_says_what_it_waits_for_and_a_second_ends_the_wait(rig, cli, presses):
    arrived, release = threading.Semaphore(0), threading.Event()

    def respond(call):
        if call.number >= 3:
            arrived.release()
            release.wait(120)
        return answer(call)

    rig.server.respond = respond
    arguments = [*command(rig), "api.concurrency=2", "api.timeout=600"]
    with subprocess.Popen(
        [sys.executable, "-c", MAIN, *arguments], stdout=-1, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            assert arrived.acquire(timeout=120) and arrived.acquire(timeout=120)
            process.send_signal(signal.SIGINT)
            assert any("Waiting up to 600 s for 2 calls" in line for line in process.stdout)
            if presses == 2:
                process.send_signal(signal.SIGINT)
            else:
                release.set()
            assert process.wait(30) == 130 and "Traceback" not in process.stdout.read()
        finally:
            process.kill()
            release.set()
    assert json.loads(Path("results/spend.json").read_text())["api_spend"]["total"]["calls"] == 5
    cli(*arguments)
    assert len(rig.calls) == 12 + (2 if presses == 2 else 0)


def test_the_only_model_stops_at_a_cap_and_its_spend_is_recorded(rig, cli):
    arguments = [*command(rig), "api.input_price=100", "api.output_price=400"]
    assert "made 5 calls" in cli(*arguments, "budget.max_calls=5", fails=True).text
    spent = json.loads(Path("results/spend.json").read_text())["api_spend"]["models"]["openai:m"]
    assert (spent["calls"], spent["usd"]) == (5, pytest.approx(5 * (20 * 100 + 400) / 1e6))
    cli(*arguments)
    assert not Path("results/spend.json").exists()


def test_a_models_own_setting_is_refused_before_any_call(rig, cli):
    models = 'models=[openai:a,{id:"openai:m",api:{samples:100000000}}]'
    assert "at most 1,000" in cli(*command(rig), models, fails=True).text and not rig.calls


def test_a_kill_at_any_write_leaves_no_old_result_beside_a_new_one(rig, cli, monkeypatch):
    def results():
        files = (path for path in Path("results").rglob("*") if path.is_file())
        return {p.name: p.read_bytes() for p in files if p.name != folder.RECORD}

    def looking(path, content):
        write(path, content)
        states.append(results())

    cli(*command(rig, 3))
    old, states, write = results(), [], folder.write_bytes
    monkeypatch.setattr(folder, "write_bytes", looking)
    cli(*command(rig, 4))
    new = states.pop()
    assert "report.html" in new.keys() & old.keys() and len(states) > 3
    for state in states:  # What a kill would have left.
        assert state.items() <= new.items() and "report.html" not in state
