"""Hosts that would each write a reply of their own all go on with the leader's."""

import socket
import subprocess
import sys

import pytest

HOST = """
import sys
from pathlib import Path
from types import SimpleNamespace

from jaxfid.config.settings import DistributedSettings, Settings
from jaxfid.runtime import devices
from jaxfid.core import Capabilities, Generated, Prompt
from jaxfid.study.workspace import Workspace

coordinator, host, folder = sys.argv[1:]
cluster = DistributedSettings(coordinator=coordinator, processes=2, process_id=int(host))
devices.join_cluster(cluster)
asked = []

def generate(prompts, max_tokens):
    asked.extend(prompt.user for prompt in prompts)
    return (Generated(prompt.user + "é" * (1 + int(host))) for prompt in prompts)

settings = Settings(store=str(Path(folder, host)))
for texts, local in (("a", True), ("ab", True), ("abc", False)):
    able = Capabilities(local=local, generate=generate)
    scorer = SimpleNamespace(name="m", capabilities=able, close=int, fingerprint=lambda: "m")
    author = Workspace(settings, models=[scorer]).author("m")
    replies = author.write([Prompt(None, text) for text in texts], 8)
print(ascii([reply.text for reply in replies]), "".join(asked))
"""


@pytest.mark.slow
def test_two_hosts_agree_and_only_the_leader_stores_or_pays(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, "-c", HOST, f"127.0.0.1:{free.getsockname()[1]}"]
    hosts = [
        subprocess.Popen([*command, host, tmp_path], stdout=subprocess.PIPE, text=True)
        for host in "01"
    ]
    try:
        said = [host.communicate(timeout=300)[0].splitlines()[-1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    texts = ascii(["aé", "bé", "cé"])
    assert said == [f"{texts} abc", f"{texts} ab"]
    assert not (tmp_path / "1").exists()
