"""Runs an API scorer against a loopback server. The fixture `rig` gives a `Rig`."""

import warnings

import numpy as np
import pytest

import jaxfid
from jaxfid.config.api import ApiSettings, BudgetSettings
from jaxfid.config.model import ModelSettings
from jaxfid.core import Job, Prompt, Readout
from jaxfid.scorers.remote.budget import Budget
from jaxfid.scorers.remote.scorer import RemoteScorer
from jaxfid.store.replies import Replies
from jaxfid.store.store import Store
from support.api_servers import Call, answering, log_odds

LABELS = Readout(("yes", "no"))
answer = answering()

every_service = pytest.mark.parametrize("rig", ["openai", "gemini", "vertex"], indirect=True)
#: Anthropic's is sampled, with one reply a variant, so that it makes as many calls as the others.
all_sdks = pytest.mark.parametrize("rig", ["openai", "gemini", "anthropic"], indirect=True)
all_services = pytest.mark.parametrize(
    "rig", ["openai", "gemini", "vertex", "anthropic", "azure"], indirect=True
)
both_sdks = pytest.mark.parametrize("rig", ["openai", "gemini"], indirect=True)


def jobs(count):
    return [Job(Prompt("Be brief.", f"Question {number:02}?")) for number in range(count)]


class Rig:
    def __init__(self, service, server, store):
        self.service, self.server, self.store = service, server, store
        self.id = "gemini:m" if service == "vertex" else f"{service}:m"
        self.url = f"{server.url}/v1" if service == "openai" else server.url
        self.calls = server.calls
        self.api = {"base_url": self.url, "vertex": service == "vertex"}
        self.api |= {"samples": 1, "reply_tokens": 1} if service == "anthropic" else {}

    def parts(self, caps=None, **api):
        self.budget = Budget(BudgetSettings(**caps or {}))
        return (
            ModelSettings(id=self.id),
            ApiSettings(**self.api | api),
            Store(self.store),
            self.budget,
        )

    def scorer(self, **settings):
        return RemoteScorer(*self.parts(**settings))

    def run(self, work, readout=LABELS, /, **settings):
        """The scores of a fresh scorer, in the order of `work`."""
        scorer = self.scorer(**settings)
        try:
            scorer.select(work, readout)
            scorer.prepare(work, readout)
            scores = list(scorer.score(work, readout))
            scorer.finish()
            self.info, self.notes = scorer.describe(readout), scorer.notes(readout)
        finally:
            scorer.close()
        order = [(job.prompt, edit) for job in work for edit in job.variants]
        assert len(scores) == len(order)
        return sorted(scores, key=lambda score: order.index((score.prompt, score.edit)))

    def read(self, tokens, readout=LABELS, completion=None):
        self.server.respond = lambda call: call.listing(tokens)
        return self.run([Job(Prompt(None, "Go on", completion))], readout)[0]

    def options(self, **settings):
        """For the calls of the Python interface. `settings` are those of `api`."""
        own = {"api": self.api | settings, "bootstrap.resamples": 20}
        return {"labels": ["yes", "no"], "store": self.store, "settings": own}

    def score(self, texts, unit="sentence", **settings):
        """Through the whole pipeline. The notes are in the result, so warnings are not shown."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            return jaxfid.score(self.id, texts, unit=unit, **self.options(**settings))

    def store_as_released(self, texts, respond):
        """Stores a reply to each text, in the form in which version 1.0.0 did."""
        client = self.scorer().client
        log = Replies(client.folder)
        path = "/chat/completions" if self.service == "openai" else "/m:generateContent"
        for text in texts:
            request = client.provider.request(Prompt(None, text), 1, "top_k")
            reply = respond(Call(0, path, {}, request.body))
            log[request.key] = {"status": reply.status, "body": reply.body}

    def stored(self):
        return "".join(path.read_text() for path in self.store.rglob("*") if path.is_file())


def codes(notes):
    return [note.code for note in notes]


def odds(score, name="log_probs"):
    first, second = np.log(np.nansum(np.exp(score.values[name]), axis=1))
    return first - second


def rows(count):
    """Texts of two sentences, no two of which share one."""
    return [f"Row {number} is here. Is {number} an even number?" for number in range(count)]


def assert_true_scores(found, texts, left_out=(), truth=log_odds):
    """Every row has the server's own log-odds and attributions, or has none at all."""
    if "count_yes" in found.prompts:
        return assert_true_counts(found, texts, left_out, truth)
    expected = [np.nan if row in left_out else truth(text) for row, text in enumerate(texts)]
    np.testing.assert_allclose(found.prompts["log_odds"], expected, atol=1e-9)
    changes = [
        expected[one.row] - truth(texts[one.row][: one.start] + texts[one.row][one.end :])
        for one in found.segments.itertuples()
    ]
    assert len(changes) >= len(texts)
    np.testing.assert_allclose(found.segments["attribution"], changes, atol=1e-9)


def assert_true_counts(found, texts, left_out, truth):
    """Of a server that gives its likelier label, once."""
    edited = [
        (one.row, texts[one.row][: one.start] + texts[one.row][one.end :])
        for one in found.segments.itertuples()
    ]
    assert len(edited) >= len(texts)
    for table, cases in ((found.prompts, enumerate(texts)), (found.segments, edited)):
        expected = [np.nan if row in left_out else truth(text) >= 0 for row, text in cases]
        np.testing.assert_array_equal(table["count_yes"].to_numpy(float, na_value=np.nan), expected)
