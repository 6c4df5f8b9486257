"""No secret is written or shown, and each goes only to the server that it was given for."""

import html
import json
import logging
import os
import subprocess
import sys
import traceback
from base64 import b64encode
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
import yaml
from support.api_servers import AMBIENT, SERVICES, ApiServer, answering, log_odds
from support.leaks import Secrets, echo_of, echoing

import jaxfid
from jaxfid.config.api import ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.config.validation import public
from jaxfid.core.errors import JaxfidError
from jaxfid.library.arguments import settings_of
from jaxfid.scorers.remote.address import Address
from jaxfid.scorers.remote.secrets import Echoes
from jaxfid.study.workspace import Workspace

TASK = ("task=custom", "task.path=rows.jsonl", "task.template={text}", "task.labels=[yes,no]")
QUICK = ("analyses=[]", "bootstrap.resamples=20", "api.samples=1", "api.retries=0")
#: What the SDKs read for themselves.
OF_THE_SDKS = (
    *("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY", "AZURE_OPENAI_AD_TOKEN"),
    "ANTHROPIC_AUTH_TOKEN",
)


@pytest.fixture
def secrets(monkeypatch, tmp_path):
    """With one in each variable that may hold one."""
    planted = Secrets()
    for variable in AMBIENT:
        monkeypatch.delenv(variable, raising=False)
    for variable in (*(key for _, key in SERVICES.values()), *OF_THE_SDKS, "OWN_KEY", "HF_TOKEN"):
        monkeypatch.setenv(variable, planted[variable])
    for vendor in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", f"X-Team: {planted[f'{vendor} header']}")
        monkeypatch.setenv(f"{vendor}_LOG", "debug")
    write_rows(tmp_path, "It rains. We stay.", "It is dry. We go.", "Please refuse.")
    return planted


@pytest.fixture
def server():
    with ApiServer(echoing) as echoes:
        yield echoes


def write_rows(folder, *texts):
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in texts))


def write_config(path, content, header=""):
    Path("mine", path).parent.mkdir(parents=True, exist_ok=True)
    Path("mine", path).write_text(header + yaml.safe_dump(content))


def model_of(service, **api):
    entry = {"id": "gemini:m" if service == "vertex" else f"{service}:m", "name": service}
    return entry | {"api": {"vertex": service == "vertex", **api}}


def received(secrets, server):
    return secrets.found_in(*map(echo_of, server.calls))


def planted_everywhere(secrets, server, monkeypatch):
    """The arguments of a run with a model for each way of giving a secret."""

    def api(place):
        extra = {"headers": {"X-Code": f"Bearer {secrets[f'{place} extra']}"}, "min_p": 0}
        return {"base_url": secrets.url(f"{server.url}/{place}", place), "extra": extra}

    for service, (variable, _) in SERVICES.items():
        # A login would take the place of OpenAI's key.
        url = server.url if service == "openai" else secrets.url(server.url, variable)
        monkeypatch.setenv(variable, url)
    monkeypatch.setenv("OWN_URL", f"{server.url}/resolved?code={secrets['resolved'][:14]}")
    write_config("model/preset.yaml", {"id": "openai:p", "api": api("preset")})
    models = [
        *map(model_of, SERVICES),
        "preset",
        {"id": "openai:entry", "api": api("entry")},
        {"id": "openai:own", "api": {"base_url": f"{server.url}/own", "key_env": "OWN_KEY"}},
        {"id": "openai:resolved", "api": {"base_url": "${oc.env:OWN_URL}", "key_env": "LATE_KEY"}},
    ]
    content = {
        "models": models,
        "api": {"extra": {"tenant": secrets["file extra"] + "-${task.name}"}},
    }
    write_config("experiment/mine.yaml", content, "# @package _global_\n")
    misplaced, misspelt = secrets["misplaced"], secrets["misspelt"]
    unused = f'{{id:"openai:r",api_key:"{misplaced}",api:{{key:"{misspelt}"}}}}'
    return (
        *("--config-dir=mine", "+experiment=mine", *TASK, *QUICK, "store=kept/store"),
        f'+api.extra.pass="{secrets["typed extra"]}"',
        f"system_prompts.reflector={unused}",
        f'+hydra.job.env_set.LATE_KEY="{secrets["env_set"]}"',
    )


def test_a_secret_in_every_place_reaches_no_file_and_no_output(
    cli, secrets, server, monkeypatch, tmp_path
):
    arguments = (*planted_everywhere(secrets, server, monkeypatch), "hydra.verbose=true")
    named = "hydra.sweep.subdir=${hydra.job.override_dirname}"
    typed = f"api.base_url={secrets.url(server.url, 'typed')}"
    one = ("models=[openai:a,openai:b]", typed, "store=kept/store", *TASK, *QUICK)
    runs = [
        cli(*arguments, "out=kept/run"),
        cli(*arguments, "command=check", "out=kept/check"),
        cli("--cfg=all", *arguments),
        cli("--cfg=job", "--resolve", "api.base_url=" + secrets.url(server.url, "typed")),
        cli("-m", *one, f"{typed},{secrets.url(server.url, 'swept')}", "out=kept/sweep"),
        cli(*one, "command=export", "out=kept/export"),
    ]
    runs.append(cli("-m", typed, "command=check", "models=[openai:a]", named, "out=kept/named"))
    write_rows(tmp_path, "Now fail.")
    runs.append(cli(*arguments, "out=kept/failed", fails=True))

    unsent = {"HF_TOKEN", "misplaced", "misspelt", *OF_THE_SDKS[2:], "GEMINI_API_KEY"}
    sent = {place for place in secrets if not place.endswith("fragment")} - unsent
    assert received(secrets, server) == sent
    assert not secrets.found_in(tmp_path / "kept", *(run.text for run in runs))
    assert server.calls[0].body["tenant"] == secrets["file extra"] + "-custom"
    assert "[hidden]" in runs[-1].text
    config = json.loads(Path("kept/run/manifest.json").read_text())["config"]
    assert config["models"][6]["api"] == {
        "base_url": f"{server.url}/entry",
        "extra": {"headers": {"X-Code": "[hidden]"}, "min_p": 0},
    }


def test_a_sweep_in_a_file_shows_no_secret(cli, secrets, server, tmp_path):
    urls = ",".join(f'"{secrets.url(server.url + place, place)}"' for place in ("/a", "/b"))
    sweep = {"hydra": {"sweeper": {"params": {"api.base_url": urls}}}}
    write_config("experiment/swept.yaml", sweep, "# @package _global_\n")
    run = cli("-m", "--config-dir=mine", "+experiment=swept", "models=[openai:m]", *TASK, *QUICK)
    assert received(secrets, server) >= {"/a pw", "/b pw"}
    assert not secrets.found_in(run.text, run.out, tmp_path / "outputs")


@pytest.mark.slow
def test_a_launchers_files_hold_no_secret(secrets, server, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    arguments = (*planted_everywhere(secrets, server, monkeypatch), "out=kept/out")
    command = [sys.executable, "-m", "jaxfid", "-m", *arguments, "hydra/launcher=submitit_local"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert received(secrets, server) >= {"entry pw", "file extra", "typed extra"}
    assert list(tmp_path.glob("kept/out/.submitit/*/*.pkl"))
    assert not secrets.found_in(tmp_path / "kept", done.stdout, done.stderr)
    assert sorted(os.listdir()) == ["kept", "mine", "rows.jsonl"]  # noqa: PTH208


def test_the_python_interface_shows_no_secret(secrets, server, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    own = {"base_url": secrets.url(server.url, "entry"), "extra": {"a": secrets["extra"]}}
    models = [{"id": "openai:a", "api": own}, "openai:b"]
    settings = {"api.base_url": secrets.url(server.url, "all"), "bootstrap.resamples": 20}
    options = {"labels": ["yes", "no"], "store": tmp_path / "store", "settings": settings}
    with pytest.warns(UserWarning) as warned:
        texts = ["A cat. A dog.", "Rain. Sun.", "Please refuse."]
        found = jaxfid.compare(models, texts, out=tmp_path / "out", analyses=[], **options)
    with pytest.raises(JaxfidError, match="HTTP 401") as caught:
        jaxfid.score(models[0], ["Now fail."], **options)
    with pytest.raises(JaxfidError, match="is no model") as misused:
        jaxfid.score(models, texts, **options)
    shown = [repr(found), repr(vars(found)), repr(settings_of(settings | {"models": models}))]
    shown += [*traceback.format_exception(caught.value), *(str(one.message) for one in warned)]
    shown += traceback.format_exception(misused.value)
    assert received(secrets, server) >= {"entry pw", "all query", "extra"}
    assert not secrets.found_in(tmp_path, caplog.text, *shown)


def test_a_proxys_password_is_not_shown(secrets, server, monkeypatch, tmp_path):
    monkeypatch.setenv("http_proxy", secrets.url(server.url, "proxy").partition("?")[0])
    monkeypatch.setenv("no_proxy", "")
    model = model_of("openai", base_url="http://127.0.0.1:9/v1")
    with pytest.raises(JaxfidError) as caught:
        jaxfid.score(model, ["Now fail."], labels=["yes", "no"], store=tmp_path)
    assert "proxy pw" in received(secrets, server)
    assert not secrets.found_in(tmp_path, str(caught.value))


@pytest.mark.parametrize(
    "argument",
    [
        "api.key_env=SECRET",
        "api.base_url=SECRET",
        "api.base_url=http://me:12/SECRET@127.0.0.1:9",
        "api.base_url=http://127.0.0.1:9/a/SECRET@127.0.0.1:9",
        "+api.base_url=http://me:SECRET@127.0.0.1:9,http://127.0.0.1:9",
        "+api.extra.code=SECRET,b",
        "+api.extra.code=SECRET=",
        "api.extra=SECRET",
        "+api.api_key=SECRET",
        "api=SECRET",
        "models={id:a,api:{extra:{code:SECRET}}}",
        "models=[{id:a,api:{extra:{code:SECRET}}",
        "models=[{id:gpt-4o,api:SECRET}]",
        "models=[broken]",
        "task.path=https://127.0.0.1:9/rows.csv?code=SECRET",
    ],
)
def test_a_mistake_is_not_quoted_with_its_secret(argument, cli, secrets, monkeypatch):
    secret = secrets["mistake"][:14]
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9")
    write_config("model/broken.yaml", {}, f"api: {{base_url: {secret}: [\n")
    flags = ["--config-dir=mine"] * ("broken" in argument)
    run = cli(*flags, "models=[openai:m]", argument.replace("SECRET", secret), fails=True)
    assert run.text.startswith("Error: ")
    assert not secrets.found_in(run.text, run.out)


def test_options_that_shape_a_reply_are_recorded():
    config = {"thinkingConfig": {"thinkingLevel": "low"}, "seed": 3}
    extra = {"reasoning_effort": "none", "generationConfig": config, "cache_prompt": False}
    url = "https://r.openai.azure.com?api-version=2024-10-21"
    api = {"base_url": url, "extra": extra, "tools": [{"parameters": {"extra": "text"}}]}
    assert public({"api": api}) == {"api": api}


def test_a_word_in_the_settings_is_left_in_what_the_model_writes(secrets, tmp_path, monkeypatch):
    monkeypatch.setenv("PLACEHOLDER", "positive")
    with ApiServer(answering("positive", "negative")) as server:
        api = {"base_url": f"{server.url}?team=negative", "extra": {"only": ["positive"]}}
        api["key_env"] = "PLACEHOLDER"
        labels = ["positive", "negative"]
        found = jaxfid.score(model_of("openai", **api), ["Good."], labels=labels, store=tmp_path)
    assert found.prompts["log_odds"].tolist() == pytest.approx([log_odds("Good.")])


@pytest.mark.parametrize("secret", ["pa ss+wo\\rd\"'", "密码" * 20 + "🔑", "two\nlines/é"])
def test_an_echo_is_found_whatever_its_symbols(secret):
    echoes = Echoes()
    echoes.add(secret)
    for encode in (str, quote, quote_plus, html.escape, lambda text: json.dumps(text)[1:-1]):
        for echo in (encode(secret), encode(encode(secret)), b64encode(secret.encode()).decode()):
            assert echoes.removed_from(f"Got {echo}.") == "Got [hidden]."


# Where keys go


@pytest.mark.parametrize("service", SERVICES)
def test_another_server_gets_the_key_that_is_named_for_it_or_none(
    service, secrets, server, monkeypatch, tmp_path
):
    monkeypatch.setenv(SERVICES[service][0], "http://127.0.0.1:9")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: {secrets['OPENAI header']}")
    options = {"labels": ["yes", "no"], "store": tmp_path}
    with pytest.raises(JaxfidError, match=r"sent no key.*api\.key_env"):
        jaxfid.score(model_of(service, base_url=server.url), ["Now fail."], **options)
    assert server.calls and not received(secrets, server)
    assert "no-key" not in echo_of(server.calls[0])
    with pytest.raises(JaxfidError, match="Check the key in OWN_KEY"):
        model = model_of(service, base_url=server.url, key_env="OWN_KEY")
        jaxfid.score(model, ["Now fail."], **options)
    assert received(secrets, server) == {"OWN_KEY"}


@pytest.mark.parametrize(
    ("service", "in_the_environment", "url", "gets_it"),
    [
        ("openai", "", "https://api.openai.com/v1", True),
        ("openai", "", "https://eu.api.openai.com/v1", True),
        ("openai", "", "http://api.openai.com/v1", False),
        ("openai", "", "https://api.openai.com.other.invalid/v1", False),
        ("openai", "", "https://api.openai.com@other.invalid/v1", False),
        ("openai", "https://gate.invalid/v1/", "https://gate.invalid:443/v1", True),
        ("openai", "https://gate.invalid/mine", "https://gate.invalid/yours", False),
        ("azure", "", "https://mine.openai.azure.com", True),
        ("azure", "https://mine.openai.azure.com", "https://yours.openai.azure.com", False),
        ("vertex", "", "https://us-central1-aiplatform.googleapis.com", True),
        ("gemini", "", "https://storage.googleapis.com", False),
        ("anthropic", "", "https://api.anthropic.com/v1", True),
    ],
)
def test_which_servers_a_vendors_key_is_for(
    service, in_the_environment, url, gets_it, secrets, monkeypatch
):
    monkeypatch.setenv(SERVICES[service][0], in_the_environment)
    entry = model_of(service, base_url=url)  # An address opens no connection.
    address = Address(ModelSettings(entry["id"]), ApiSettings(**entry["api"]))
    assert bool(address.key()) == gets_it


def test_a_named_key_does_not_follow_a_model_to_another_server(secrets):
    def keys(*models, **api):
        workspace = Workspace(settings_of({"models": list(models), "api": api}))
        workspace.require_keys_apart()
        return [source.scorer.address.key_envs for source in workspace.sources.values()]

    here, there = "http://127.0.0.1:9/v1", {"base_url": "http://127.0.0.2:9/v1"}
    moved = {"id": "openai:moved", "api": there}
    assert keys({"id": "llama-3.3-70b-api", "api": there}) == [()]
    assert keys("openai:a", moved, base_url=here, key_env="OWN_KEY") == [("OWN_KEY",), ()]
    assert keys("openai:a", "openai:b", base_url=here, key_env="OWN_KEY") == [("OWN_KEY",)] * 2
    gateway = {"id": "gemini:c", "api": {"base_url": "http://127.0.0.1:9/google"}}
    assert keys("openai:a", "anthropic:b", base_url=here, key_env="OWN_KEY") == [("OWN_KEY",)] * 2
    assert (
        keys(gateway, {"id": "openai:a", "api": {"base_url": here}}, key_env="OWN_KEY")
        == [("OWN_KEY",)] * 2
    )
    for other in (moved, "gemini:b"):
        with pytest.raises(JaxfidError, match=r"api\.key_env holds for both"):
            keys("openai:a", other, key_env="OWN_KEY")
    with pytest.raises(JaxfidError, match=r"api\.key_env holds for both"):
        Workspace(settings_of({"models": [moved], "api.key_env": "OWN_KEY"})).author("gemini:b")
