"""The store keys that version 1.1.0 added. Under other keys, all would be paid for again."""

from dataclasses import replace

from support.surface import RELEASES

from jaxfid import Conversation, Edit, FunctionScorer, Message, Prompt, Readout, ToolCall, signals
from jaxfid.config.api import ApiSettings, BudgetSettings
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.scorers.local.fingerprint import through_transformers, weights_fingerprint
from jaxfid.scorers.remote.budget import Budget
from jaxfid.scorers.remote.scorer import RemoteScorer
from jaxfid.store.store import Store

PROMPT, LABELS = Prompt("Be brief.", "Café 🙂. Two."), Readout(("yes", "no"))
CHAT = Conversation(
    [
        ("developer", "Be brief."),
        Message("user", "Café 🙂. Two.", name="ann"),
        Message("assistant", "", (ToolCall("call_1", "find", '{"order": 7}'),)),
        Message("tool", "Paid.", tool_call_id="call_1"),
        ("user", "And now?"),
    ]
)
TOOLS = [{"type": "function", "function": {"name": "route", "parameters": {"type": "object"}}}]


def variant_keys():
    return {
        "conversation": CHAT.key(),
        "conversation that is a prompt": Conversation(PROMPT.messages).key(),
        "prefill": PROMPT.with_prefill("So:").key(),
        "reasoning": PROMPT.with_prefill("So:", "Hm. ").key(Edit("assistant", 0, 4, turn=2)),
        "response": CHAT.with_completion("Yes.").key(),
        "own options": Conversation(PROMPT.messages, options=["a", "b c"]).key(),
        "last turn": CHAT.key(Edit("user", 0, 4)),
        "earlier turn": CHAT.key(Edit("user", 0, 4, "Tea", turn=1)),
        "dropped turn": CHAT.key(Edit("tool", 0, 5, drops_turn=True)),
        "several edits": PROMPT.key((Edit("user", 8, 12), Edit("system", 0, 3))),
        "several edits of turns": CHAT.key((Edit("user", 0, 4), Edit("user", 0, 4, turn=1))),
    }


def readout_keys():
    return {
        "one_token": replace(LABELS, rule="one_token").key,
        "paper": replace(LABELS, rule="paper").key,
        "options": Readout(("option_0", "option_1"), options=True).key,
        "by_token": Readout(by_token=True).key,
        "reply_field": replace(LABELS, reply_field="result.queue").key,
    }


def signal_keys(store):
    named = ["gradient", "attention_gradient", "integrated_gradient", "patching"]
    shelf = store.scores("fingerprint", LABELS)
    return {
        f"{one.name} of {quantity}": shelf.parts_of(one, Readout(quantity=quantity)).folder.name
        for one in signals.chosen(Settings(signals=named))
        if one.measure
        for quantity in ("log_odds", "expected")
    }


def local_keys(store, folder):
    weights = ("config.json", "generation_config.json", "model.safetensors")
    words = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
    files = {"model": weights + words, "words": words}
    files["adapter"] = ("adapter_config.json", "adapter_model.safetensors")
    for part, names in files.items():
        (folder / part).mkdir()
        for name in names:
            (folder / part / name).write_text("{}" if name.endswith(".json") else name)

    def local(template="auto", **parts):
        entry = ModelSettings(str(folder / "model"), **parts)
        return weights_fingerprint(Checkpoint.of(entry), store, template, "float32")

    return {
        "local": local(),
        "local, raw": local("raw"),
        "local, with an adapter": local(adapter=str(folder / "adapter")),
        "local, with another tokenizer": local(tokenizer=str(folder / "words")),
        "through transformers": through_transformers("fingerprint", "5.0.0"),
        "function": FunctionScorer("m", dict, "1").fingerprint(),
        "function, sampled twice": FunctionScorer("m", dict, "1", samples=2).fingerprint(),
    }


def remote_keys(store):
    def remote(service, template="auto", **api):
        model = ModelSettings(f"{service}:m", template=template)
        api = ApiSettings(base_url="http://127.0.0.1:9/v1", **api)
        return RemoteScorer(model, api, store, Budget(BudgetSettings()))

    def provider(service, **api):
        return remote(service, **api).client.provider

    tools = {"readout": "sample", "tools": TOOLS, "tool_choice": "route"}
    first, answered = provider("openai").request(CHAT, 1, "top_k"), CHAT.with_completion("Yes.")
    keys = {
        "path": remote("openai", readout="path", reply_tokens=9).fingerprint(),
        "raw": remote("openai", "raw").fingerprint(),
        "raw request": provider("openai", template="raw").request(PROMPT, 1, "top_k").key,
        "prefilled request": provider("openai").request(CHAT.with_prefill("So:"), 1, "top_k").key,
        "later draw": replace(first, draw=3).key,
        "later period": replace(first, period=2).key,
    }
    for way in ("prompt_logprobs", "echo"):
        scoring = provider("openai", continuation=way)
        keys[f"{way} request"] = scoring.scoring_request(answered, "").key
    for service in ("openai", "azure", "gemini", "anthropic"):
        own = provider(service)
        keys |= {
            service: remote(service).fingerprint(),
            f"{service} with tools": remote(service, samples=3, **tools).fingerprint(),
            f"{service} endpoint": remote(service).client.folder.name,
            f"{service} sample request": own.request(CHAT, 9, "sample").key,
            f"{service} tool request": provider(service, **tools).request(CHAT, 9, "sample").key,
            f"{service} greedy request": own.request(CHAT, 9, "greedy").key,
        }
        if own.has_log_probs:
            keys[f"{service} path request"] = own.request(CHAT, 9, "top_k").key
    return keys


def store_keys(folder):
    store = Store(folder / "store")
    keys = variant_keys() | readout_keys() | signal_keys(store)
    return keys | local_keys(store, folder) | remote_keys(store)


def test_store_keys_and_fingerprints(tmp_path, monkeypatch):
    """Under this release's methods, which a correction may raise."""
    monkeypatch.setattr("jaxfid.scorers.remote.scorer.METHOD", 3)
    monkeypatch.setattr("jaxfid.scorers.local.fingerprint.METHOD", 2)
    monkeypatch.setattr("jaxfid.scorers.counting.METHOD", 1)
    assert store_keys(tmp_path) == RELEASES["release2"]["keys"]
