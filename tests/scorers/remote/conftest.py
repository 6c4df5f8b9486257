import pytest
from support.api_rig import Rig
from support.api_servers import AMBIENT, KEY, SERVICES, ApiServer

from jaxfid.scorers.remote import client


@pytest.fixture
def rig(request, tmp_path, monkeypatch):
    for name in AMBIENT:
        monkeypatch.delenv(name, raising=False)
    for vendor in ("OPENAI", "GOOGLE", "ANTHROPIC", "AZURE_OPENAI"):
        monkeypatch.setenv(f"{vendor}_API_KEY", KEY)
    monkeypatch.setattr(client, "FIRST_WAIT", 0)
    with ApiServer() as server:
        rig = Rig(getattr(request, "param", "openai"), server, tmp_path / "store")
        monkeypatch.setenv(SERVICES[rig.service][0], rig.url)  # Only this server gets the key.
        yield rig


@pytest.fixture
def pauses(monkeypatch):
    """The waits that would have been slept, on a clock that stands still."""
    asked, pace = [], client.Pace
    monkeypatch.setattr(client, "Pace", lambda rate: pace(rate, lambda: 0.0))
    monkeypatch.setattr(client.Client, "_pause", lambda _, seconds: asked.append(seconds))
    return asked
