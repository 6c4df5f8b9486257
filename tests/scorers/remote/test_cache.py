"""The log holds replies alone, and a server's profile is read from either of its forms."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.api_rig import LABELS, answer, jobs
from support.api_servers import error

from jaxfid import Job, Prompt
from jaxfid.scorers.remote.cache import Profile, ReplyCache
from jaxfid.store.replies import Replies

RELEASE_2 = Path(__file__).parents[2] / "stores" / "release2" / "store" / "replies"


def test_what_a_run_learns_is_kept_beside_its_replies(rig):
    rig.server.respond = lambda call: error(403, "No") if "02" in call.user else answer(call)
    rig.run(jobs(4))
    client = rig.scorer().client
    keys = list(Replies(client.folder))
    assert len(keys) == 3 and all(re.fullmatch("[0-9a-f]{32}", key) for key in keys)
    key = f"{client.asking}:{LABELS.key}"
    assert client.profile == Profile(
        failed_rows={jobs(4)[2].prompt.key()},
        worked={f"{client.asking}:top_k"},
        labelled={key},
        pinned={key: ["temperature", "top_p"]},
    )


def test_a_quote_writes_no_profile(rig):
    rig.store_as_released(["Well?"], answer)
    assert rig.scorer().quote([Job(Prompt(None, "Well?"))], LABELS).cached == 1
    assert not list(rig.store.rglob("profile.json"))


def test_every_kind_of_entry_in_an_earlier_log_reaches_the_profile(tmp_path):
    earlier = {
        "choices:several": True,
        "singly:128": True,
        "failed:row": True,
        "continues:a": False,
        "control:a": 9,
        "worked:a:sample": True,
        "labelled:a:r": True,
        "pinned:a:r": ["temperature", "top_p"],
        "pinned:a:r#1": ["temperature"],
        "lengths:a:r": [30, 4],
        "trial:0": {"status": 200, "body": {}},
    }
    log = Replies(tmp_path)
    for key, value in earlier.items():
        log[key] = value
    expected = Profile(
        *(2, {128}, {"row"}, set(), {}, {"a": False}, {"a": 9}, {"a:sample"}, {"a:r"}),
        *({"a:r": ["temperature"]}, {"a:r": [30, 4]}),
    )
    with (cache := ReplyCache(log)).locked():
        assert cache.profile == expected
    assert Profile.from_json(json.loads((tmp_path / "profile.json").read_text())) == expected


def test_the_frozen_stores_profiles_are_read(tmp_path):
    folders = list(shutil.copytree(RELEASE_2, tmp_path / "replies").iterdir())
    profiles = [ReplyCache(Replies(folder)).profile for folder in folders]
    # The number of distinct keys with each prefix in those logs.
    counts = {"worked": 7, "labelled": 7, "pinned": 8, "lengths": 4}
    assert {name: sum(len(vars(one)[name]) for one in profiles) for name in counts} == counts
    assert sum(profile.most_given > 1 for profile in profiles) == 1


def test_two_jobs_add_to_one_profile(tmp_path):
    caches = [ReplyCache(Replies(tmp_path)) for _ in range(2)]
    for row, cache in zip("ab", caches, strict=True):
        with cache.locked():
            cache.profile.failed_rows.add(row)
    assert ReplyCache(Replies(tmp_path)).profile.failed_rows == {"a", "b"}


RERUN = """
import sys
import jaxfid
options = {"labels": ["yes", "no"], "store": sys.argv[1], "settings": {"api.base_url": sys.argv[2]}}
jaxfid.score("openai:m", ["One. Two."], **options)
print(*sys.modules)
"""


@pytest.mark.slow
def test_a_run_from_the_store_imports_nothing_that_only_a_call_needs(rig):
    rig.score(["One. Two."])
    command = [sys.executable, "-c", RERUN, rig.store, rig.url]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    unused = {
        f"jaxfid.scorers.remote.{name}" for name in ("secrets", "gemini_api", "anthropic_api")
    }
    assert "jaxfid.scorers.remote.scorer" in imported and len(rig.calls) == 3
    assert not {"openai", "tenacity", "filelock", "urllib.request", *unused} & set(imported)
