"""`openai:` against a real llama.cpp server, and against the local engine on the same weights."""

from contextlib import closing

import numpy as np
import pytest
from support.api_servers import KEY
from support.llama_server import MODEL, find_binary, llama_server

from jaxfid.config.settings import ApiSettings, BudgetSettings, ModelSettings, Settings
from jaxfid.errors import JaxfidError
from jaxfid.records import Edit, Job, Prompt, Readout
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.remote import Budget, RemoteScorer
from jaxfid.store.store import Store

pytestmark = pytest.mark.slow
# A server lists single tokens.
READOUT = Readout(("yes", "no"), rule="one_token")
FACTS = [
    ("The sky is blue.", " Grass is green.", " Is the sky blue?"),
    ("Penguins cannot fly.", " They swim well.", " Can penguins fly?"),
    ("Paris is in France.", " It has a café or two.", " Is Paris in Spain?"),
    ("Water boils at 100 degrees.", " Ice floats on it.", " Does ice sink in water?"),
]
JOBS = [
    Job(
        Prompt("Answer yes or no.", first + second + question),
        (Edit("user", 0, len(first)), Edit("user", len(first), len(first + second))),
    )
    for first, second, question in FACTS
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    if (binary := find_binary()) is None:
        pytest.skip("no llama-server: install llama.cpp, or set JAXFID_LLAMA_SERVER to the binary")
    with llama_server(binary, tmp_path_factory.mktemp("llama")) as base_url:
        yield base_url


@pytest.fixture
def served(url, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    def scorer(**api):
        api = ApiSettings(base_url=url, extra={"cache_prompt": False}, concurrency=2, **api)
        model = ModelSettings(id="openai:smollm2")
        return RemoteScorer(model, api, Store(tmp_path), Budget(BudgetSettings()))

    return scorer


def scores(scorer, jobs, readout=READOUT):
    with closing(scorer):
        scorer.prepare(jobs, readout)
        return {score.prompt.key(score.edit): score for score in scorer.score(jobs, readout)}


def log_odds(log_probs):
    first, second = np.log(np.nansum(np.exp(np.asarray(log_probs, float)), axis=1))
    return first - second


@pytest.fixture(scope="module")
def local(url, tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("store"))
    scorer = LocalScorer(ModelSettings(id=MODEL), Settings(dtype="float32"), store)
    return {
        key: np.asarray(score.values["log_probs"]) for key, score in scores(scorer, JOBS).items()
    }


@pytest.mark.parametrize("top_k", [20, 200])
def test_log_odds_match_the_local_engine(served, local, top_k):
    over_all, over_listed = [], []
    for key, score in scores(served(top_k=top_k), JOBS).items():
        remote, exact = score.values["log_probs"], local[key]
        listed = np.isfinite(remote)
        assert remote[listed] == pytest.approx(exact[listed], abs=0.002)
        assert not (exact[~listed] > score.values["floor"] + 0.002).any()
        if listed.any(axis=1).all():
            over_all.append(abs(log_odds(remote) - log_odds(exact)))
            over_listed.append(abs(log_odds(remote) - log_odds(np.where(listed, exact, np.nan))))
    print(f"K {top_k}, n {len(over_all)}: listed {max(over_listed):.1e}, all {max(over_all):.1e}")
    assert len(over_all) >= 10
    assert max(over_listed) < 0.01
    # The top 20 lack spellings such as "yes" beside "Yes", which the local engine counts.
    assert max(over_all) < (0.1 if top_k == 20 else 0.01)


def test_a_prompt_beyond_the_context_is_too_long(served):
    long = Prompt(None, "word " * 2000)
    assert scores(served(), [Job(JOBS[0].prompt), Job(long)])[long.key()].status == "too_long"


def test_an_ignored_echo_stops_the_run(served):
    with pytest.raises(JaxfidError, match="did not score the prompt"):
        scores(served(continuation="echo"), [Job(Prompt(None, "The sky is", "blue"))], Readout())
