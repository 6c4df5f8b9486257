"""What a fresh install gets, and that it runs. `make wheel` runs a real model from here."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.api_servers import as_openai
from support.economy import as_for_users
from support.reference import SMOL, STORY, reference

ROOT = Path(__file__).parents[1]

SYSTEM, LABELS = "Reply with yes or no.", ("yes", "no")
SENTENCES = [*(f"{one}. " for one in (2 * STORY).split(". ")[:-1]), "Did the ferry run?"]
#: By transformers, for SMOL: with every sentence, and then without each.
LOG_ODDS = [1.031536, 0.285423, 0.373137, 0.64589, 0.735769, 1.836044]

#: The tests' children have no torch already.
WITHOUT_EXTRAS = """
import sys
extras = "accelerate anthropic captum gepa gguf hydra_plugins peft submitit"
sys.modules |= dict.fromkeys(extras.split())
from jaxfid import *
from jaxfid.cli import main
main()
"""


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_each_requirement_has_one_fixed_version_within_its_bounds(python):
    """If this fails, run `make versions`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    machine = {"python_version": python, "python_full_version": f"{python}.0"}
    fixed = {}
    for line in (ROOT / "constraints.txt").read_text().splitlines():
        if line.startswith("#"):
            continue
        pin = Requirement(line)  # An option that names a registry does not parse.
        (exactly,) = pin.specifier
        assert exactly.operator == "==" and "+" not in exactly.version, line
        if not pin.marker or pin.marker.evaluate(machine):
            assert fixed.setdefault(pin.name, exactly.version) == exactly.version, line
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for wanted in map(Requirement, group):
            if wanted.name != project["name"]:
                assert fixed[canonicalize_name(wanted.name)] in wanted.specifier, wanted
    assert fixed["jax"] == fixed["jax-cuda13-plugin"] == fixed["jax-cuda12-plugin"]


@pytest.mark.slow
def test_a_real_model_and_an_api_run_with_no_extra(tmp_path, monkeypatch):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "".join(SENTENCES)}))
    task = ["task=custom", "task.path=rows.jsonl", "task.template={text}", f"task.system={SYSTEM}"]
    task += ["task.labels=[yes,no]", "task.label_rule=one_token"]
    command = [sys.executable, "-c", WITHOUT_EXTRAS, *task, f"models=[{SMOL},openai:m]", "out=out"]
    with as_openai(monkeypatch) as server:
        done = subprocess.run(
            command, cwd=tmp_path, env=as_for_users(), capture_output=True, text=True
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert server.calls and (tmp_path / "out" / "report.html").exists()

    prompts, segments = (
        pd.read_parquet(tmp_path / "out" / f"{name}.parquet").query("model.str.contains('SmolLM2')")
        for name in ("prompts", "segments")
    )
    whole, falls = prompts["log_odds"].item(), segments.query("role == 'user'")["attribution"]
    np.testing.assert_allclose([whole, *(whole - falls)], LOG_ODDS, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_the_expected_log_odds_are_those_of_transformers():
    model = reference(SMOL)
    shortened = [SENTENCES[:at] + SENTENCES[at + 1 :] for at in range(len(SENTENCES))]
    found = []
    for sentences in (SENTENCES, *shortened):
        logits = model.forward(model.ids(model.text(SYSTEM, "".join(sentences))))[0]
        found.append(np.subtract(*model.label_log_probs(logits, LABELS)))
    np.testing.assert_allclose(found, LOG_ODDS, atol=2.5e-4, rtol=0)
