"""`openai:` against a real llama.cpp server, and against the local engine on the same weights."""

from contextlib import closing

import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import binomtest
from support.api_servers import KEY
from support.llama_server import MODEL, find_binary, llama_server
from support.reference import reference

from jaxfid.config.api import ApiSettings, BudgetSettings
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.core import Conversation, Edit, Generated, Job, Message, Prompt, Readout, ToolCall
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.remote.budget import Budget
from jaxfid.scorers.remote.scorer import RemoteScorer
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

    def scorer(template="auto", **api):
        api = ApiSettings(base_url=url, concurrency=2, **{"extra": {"cache_prompt": False}} | api)
        model = ModelSettings(id="openai:smollm2", template=template)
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


def test_sampled_frequencies_match_the_local_engine(served, local):
    """The server has one slot, and so refuses `n`. Its own defaults would cut the tail off."""
    exact = {key: np.nansum(np.exp(values), axis=1) for key, values in local.items()}
    # The prompts with the most labels, so that the probe is all but sure to see one.
    jobs, draws = sorted(JOBS, key=lambda job: -exact[job.prompt.key()].sum())[:3], 20
    scorer = served(readout="sample", samples=draws, reply_tokens=1, extra={})
    found = scores(scorer, [Job(job.prompt) for job in jobs])
    print({key[:4]: (one.values["label_counts"], exact[key] * draws) for key, one in found.items()})
    for key, score in found.items():
        for count, chance in zip(score.values["label_counts"], exact[key], strict=True):
            assert binomtest(int(count), draws, chance).pvalue > 1e-6  # No seed can be set.
    assert scorer.describe(READOUT).details["pinned"] == [
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "repetition_penalty",
    ]


def test_a_label_under_a_json_schema_matches_transformers(served):
    labels, start = ("New York", "New Delhi", "Paris"), '{"city": "'
    schema = {"type": "object", "properties": {"city": {"enum": labels}}, "required": ["city"]}
    form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    extra = {"response_format": form, "temperature": 0, "cache_prompt": False}
    prompt = Conversation(
        [
            ("user", "Where is the Louvre?"),
            ("assistant", start + 'Paris"}'),
            ("user", "Where is Central Park?"),
            ("assistant", start + 'New York"}'),
            ("user", "Where is Times Square?"),
        ]
    )
    scorer = served(extra=extra, reply_tokens=8, top_k=200)
    readout = Readout(labels, variants=False, reply_field="city")
    found = scores(scorer, [Job(prompt)], readout)[prompt.key()].values["log_probs"][:, 0]

    truth = reference(MODEL)
    turns = [{"role": role, "content": text} for role, text in prompt.messages]
    text = truth.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    first, second = (
        log_softmax(truth.forward(truth.ids(text + start + more))[0]) for more in ("", "New")
    )
    new, york, delhi, paris = (truth.ids(one)[0] for one in ("New", " York", " Delhi", "Paris"))
    exact = [first[new] + second[york], first[new] + second[delhi], first[paris]]
    print(f"under a schema: {found} against {exact}")
    assert found == pytest.approx(exact, abs=2e-3)


def test_a_prompt_beyond_the_context_is_too_long(served):
    long = Prompt(None, "word " * 2000)
    assert scores(served(), [Job(JOBS[0].prompt), Job(long)])[long.key()].status == "too_long"


def test_an_ignored_echo_stops_the_run(served):
    with pytest.raises(JaxfidError, match="did not score the prompt"):
        scores(served(continuation="echo"), [Job(Prompt(None, "The sky is", "blue"))], Readout())


ASKED = [("system", "Be brief."), ("user", "Is it wet?")]
TOOL = [
    Message("assistant", "", (ToolCall("1", "sky", "{}"),)),
    Message("tool", "Rain.", tool_call_id="1"),
]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("auto", Conversation([*ASKED, ("assistant", "No"), ASKED[1], *TOOL])),
        ("auto", Conversation(ASKED).with_prefill("\n\nAnswer:", reasoning="It rains.")),
        ("raw", Prompt("Q: Is ice hot?\nA: No\n", "Q: Is fire hot?\nA:")),
    ],
)
def test_tool_turns_a_prefill_and_raw_text_match_transformers(served, template, prompt):
    truth, readout, scorer = reference(MODEL), Readout(("Yes", "No")), served(template)
    if template == "raw":
        text = prompt.system + prompt.user
    else:
        turns = [{"role": role, "content": text} for role, text in prompt.messages]
        text = truth.tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, tokenize=False
        )
    exact = log_softmax(truth.forward(truth.ids(text + prompt.prefill))[0])
    found = scores(scorer, [Job(prompt)], readout)[prompt.key()].values["log_probs"]
    listed = np.argwhere(np.isfinite(found))
    errors = [found[a, b] - exact[truth.ids(readout.spellings[a][b])].item() for a, b in listed]
    print(f"{len(errors)} listed spellings, within {np.abs(errors).max():.1e}")
    assert len(errors) >= 2 and np.abs(errors).max() < 1e-3
    assert not scorer.describe(readout).notes  # The server's counts confirm the prefill.


def test_a_greedy_reply_carries_its_prefill_on(served):
    prompt = Conversation([("user", "Capital of France?")], "The capital of France is")
    with closing(served()) as scorer:
        assert list(scorer.generate([prompt], 2)) == [Generated(" Paris.", cut_short=True)]


def test_a_response_is_refused_at_the_probe(served):
    job, scorer = Job(Prompt(None, "Hi", "Hello.")), served(continuation="prompt_logprobs")
    with pytest.raises(JaxfidError, match=r"did not score the prompt.*vLLM"):
        scores(scorer, [job], Readout(by_token=True))
