"""`hf:ID` and loaded models: against the engine, and against transformers run on whole texts."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.reference import GPT2, TINY, Reference, save_tiny, token_attention

import jaxfid
from jaxfid import Conversation, Edit, JaxfidError, Job, Prompt, Readout
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.core import label_totals
from jaxfid.data.segments import sentences
from jaxfid.scorers.hf.scorer import HfScorer
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.store.store import Store

pytestmark = pytest.mark.slow

SYSTEM = "You judge reviews. Reply with true or false."
TEXTS = [
    "The soup was cold. The staff were kind. The staff were kind. We left at nine.",
    "The room was clean. Nobody came. Was it good?",
]
EXTRAS = frozenset({"layers", "lens_kl", "residuals"})
LABELS = Readout(("true", "false"), extras=EXTRAS)


def job_of(prompt, system=False):
    edits = [Edit("user", *span) for span in sentences(prompt.user)]
    return Job(prompt, (*edits, *([Edit("system", *sentences(SYSTEM)[1])] if system else [])))


JOBS = [job_of(Prompt(SYSTEM, text), system=not at) for at, text in enumerate(TEXTS)]
JOBS.append(job_of(Prompt(SYSTEM, "The tea was hot. Fine.")))


def through_hf(folder, tmp_path, **entry):
    return HfScorer(ModelSettings(f"hf:{folder}", **entry), Settings(), Store(tmp_path / "store"))


def by_key(scorer, jobs, readout):
    return {score.prompt.key(score.edit): score for score in scorer.score(jobs, readout)}


def assert_as_the_engine(folder, tmp_path, jobs, readout):
    native = LocalScorer(ModelSettings(str(folder)), Settings(), Store(tmp_path / "store"))
    scorer = through_hf(folder, tmp_path)
    wanted, found = by_key(native, jobs, readout), by_key(scorer, jobs, readout)
    unexposed = set(scorer.describe(readout).details["unexposed"])
    assert unexposed == {"dla_embedding", "dla_attention", "dla_mlp"}
    assert found.keys() == wanted.keys()
    for key, score in wanted.items():
        assert (found[key].status, found[key].note) == (score.status, score.note)
        assert found[key].values.keys() == score.values.keys() - unexposed
        for name, value in found[key].values.items():
            small = 1e-9 if name.startswith("attention") else 1e-3
            np.testing.assert_allclose(value, score.values[name], 1e-3, small, err_msg=name)
    return scorer, native


@pytest.mark.parametrize(
    ("readout", "prompt"),
    [
        (LABELS, None),
        (Readout(by_token=True), Prompt(SYSTEM, TEXTS[1], "It was. Mostly.")),
        (
            Readout(("A", "B", "C"), options=True),
            Conversation([("user", TEXTS[1])], options=["New York", "New York City", "Old town"]),
        ),
    ],
)
def test_every_signal_is_the_engines(tiny_models, tmp_path, readout, prompt):
    jobs = [job_of(prompt)] if prompt else [*JOBS, Job(Prompt(None, "Too long. " * 900))]
    scorer, native = assert_as_the_engine(tiny_models[0], tmp_path, jobs, readout)
    assert scorer.fingerprint() != native.fingerprint()
    if prompt is None:
        own, other = scorer.unembedding_sample(), native.unembedding_sample()
        assert all(np.array_equal(own[key], other[key]) for key in other)


def test_real_weights_with_a_layer_norm(tmp_path):
    assert_as_the_engine(GPT2, tmp_path, JOBS[2:], replace(LABELS, rule="one_token"))


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 6}
LONG_ROPE |= {"long_factor": [4.0] * 6}
SMALL_STATE = {f"linear_{key}_head_dim": 8 for key in ("key", "value")}
SMALL_STATE |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
OTHERS = {
    "cohere2": {"sliding_window": 9, "logit_scale": 0.25},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 40},
    "qwen3_5_text": SMALL_STATE
    | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    "mamba2": {"state_size": 4, "num_heads": 8, "head_dim": 12, "n_groups": 1, "chunk_size": 16},
}


@pytest.mark.parametrize("family", OTHERS)
def test_other_architectures_equal_whole_passes(family, small_tokenizer, tmp_path):
    """A window that the prompt outgrows, a rotation that changes midway, and recurrent states."""
    import torch
    import transformers

    fields = OTHERS[family] | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    folder = save_tiny(tmp_path / "model", family, tokenizer=small_tokenizer, **fields)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    scorer, readout = through_hf(folder, tmp_path), Readout(("true", "quite false"), variants=False)
    jobs, lengths = JOBS[::2], set()
    found = by_key(scorer, jobs, readout)
    for job in jobs:
        for edit in job.variants:
            ids = scorer.encoder.encode(job.prompt.edited(edit)).tokens.tolist()
            values, wanted = found[job.prompt.key(edit)].values, []
            lengths.add(len(ids))
            with torch.no_grad():
                first = model(torch.tensor([ids]), output_attentions=True)
                for reply in scorer.encoder.continuations(job.prompt, readout.labels):
                    later = model(torch.tensor([[*ids, *reply[:-1]]])).logits[0, len(ids) :]
                    steps = torch.cat([first.logits[0, -1:], later]).log_softmax(-1)
                    wanted.append(float(steps[range(len(reply)), reply].sum()))
            np.testing.assert_allclose(label_totals(values["log_probs"]), wanted, atol=2e-4)
            if edit is None:
                weights = [one for one in first.get("attentions") or () if one is not None]
                by_token = token_attention(torch.cat(weights).numpy()) if weights else {}
                continue
            assert ("attention_mean" in values) == (family != "mamba2")
            (tokens,) = scorer.tokens_of(job.prompt, [edit])
            for name, own in by_token.items():
                assert values[name] == pytest.approx(own[tokens].sum(), rel=1e-3), name
    assert min(lengths) < 40 < max(lengths)
    info = scorer.describe(readout)
    assert info.details["reuses_prefix"]
    codes = {
        "cohere2": "capped_logits",
        "qwen3_5_text": "partial_attention",
        "mamba2": "no_attention",
    }
    assert [note.code for note in info.notes] == ([codes[family]] if family in codes else [])


@pytest.fixture
def loaded(tiny_models):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(tiny_models[0], attention_dropout=0.5)


def test_the_prefix_is_computed_once(loaded, monkeypatch):
    scorer, counted = jaxfid.TransformersScorer(loaded), []
    scorer.load()
    embedding = loaded.get_input_embeddings()
    embed = embedding.forward
    monkeypatch.setattr(embedding, "forward", lambda ids: counted.append(ids.numel()) or embed(ids))
    job = job_of(Prompt(20 * SYSTEM, TEXTS[0]))
    list(scorer.score([job], Readout(("true", "false"), rule="one_token")))
    assert sum(counted) < 1.3 * scorer.lengths([job])[0]


def test_a_cache_that_loses_its_state_is_not_used(loaded, monkeypatch):
    import transformers

    wanted = by_key(jaxfid.TransformersScorer(loaded), JOBS[1:], LABELS)
    update = transformers.DynamicCache.update

    def lossy(cache, keys, values, layer, *rest, **more):
        if cache.get_seq_length(layer):
            cache.layers[layer].values[..., -1, :] = 0
        return update(cache, keys, values, layer, *rest, **more)

    monkeypatch.setattr(transformers.DynamicCache, "update", lossy)
    scorer = jaxfid.TransformersScorer(loaded)
    for key, score in by_key(scorer, JOBS[1:], LABELS).items():
        for name, value in wanted[key].values.items():
            np.testing.assert_allclose(score.values[name], value, atol=1e-3, err_msg=name)
    assert not scorer.describe(LABELS).details["reuses_prefix"]


def test_a_loaded_model_is_left_as_it_was_and_scored_anew_once_changed(loaded, tmp_path):
    import torch

    def log_odds(model):
        options = {"labels": ["true", "false"], "store": tmp_path, "unit": "none"}
        with pytest.warns(UserWarning, match="probability"):
            return jaxfid.score(model, TEXTS, **options).prompts["log_odds"].to_numpy()

    first = log_odds(loaded.train())
    assert loaded.training and loaded.config._attn_implementation == "sdpa"
    np.testing.assert_allclose(first, log_odds(f"hf:{loaded.name_or_path}"), atol=1e-5)
    # Neither change shows on a short text without this word.
    (soup,) = jaxfid.load(loaded).tokenizer.encode(" soup", add_special_tokens=False)[-1:]
    with torch.no_grad():
        loaded.get_input_embeddings().weight[soup] *= -1
    second = log_odds(loaded)
    loaded.model.layers[0].register_forward_hook(lambda _, __, x: x * (1 + (x.shape[1] > 30)))
    third = log_odds(loaded)
    assert second[0] != first[0] and second[1] == pytest.approx(first[1], abs=1e-5)
    assert np.abs(third - second).min() > 1e-4


@pytest.mark.parametrize("change", ["embedding", "head", "hook"])
def test_a_model_that_changes_between_calls_gives_its_own_new_logits(change, loaded):
    """Neither the cache of a shared start nor the float32 copy of the head may be the old one."""
    import torch

    model = jaxfid.load(loaded.eval().to(torch.bfloat16 if change == "head" else torch.float32))
    prompt = Prompt(SYSTEM, TEXTS[1])
    before, _ = model.ablate(prompt), model.ablate(prompt)
    if change == "hook":
        loaded.model.layers[0].register_forward_hook(lambda _, __, x: x * (1 + (x.shape[1] > 30)))
    elif change == "head":
        loaded.lm_head.weight.data *= -1
    else:
        loaded.get_input_embeddings().weight.data[model.tokens(prompt)[0]] *= -1
    with torch.no_grad():
        wanted = loaded(torch.tensor([model.tokens(prompt)])).logits[0, -1].float().numpy()
    close = 0.2 if change == "head" else 1e-4
    assert np.abs(wanted - before.logits[0]).max() > 10 * close
    np.testing.assert_allclose(model.ablate(prompt).logits[0], wanted, atol=close)


def test_ablations_and_replies_are_transformers_own(loaded):
    import torch

    expected, job = Reference(loaded.name_or_path), JOBS[0]
    found = jaxfid.load(loaded).ablate(job.prompt, job.edits)
    for at, tokens in enumerate(found.tokens):
        logits, residuals, attention = expected.forward(tokens.tolist())
        np.testing.assert_allclose(found.logits[at], logits, atol=1e-4)
        np.testing.assert_allclose(found.residuals[at], residuals, atol=1e-4)
        rows = np.pad(
            attention[:, :, -1], [(0, 0), (0, 0), (0, len(found.tokens[0]) - len(tokens))]
        )
        np.testing.assert_allclose(found.attention[at], rows, atol=1e-5)
    (reply,) = jaxfid.TransformersScorer(loaded).generate([job.prompt], 5)
    ids = torch.tensor(found.tokens[0][None], dtype=torch.long)
    written = expected.model.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
    assert reply.text == expected.tokenizer.decode(written).rstrip("\ufffd")


def test_in_bfloat16_the_logits_are_not_rounded(tiny_models, tmp_path):
    scorer = through_hf(tiny_models[0], tmp_path, dtype="bfloat16")
    exact = through_hf(tiny_models[0], tmp_path).ablate(JOBS[0].prompt, []).logits
    rough = scorer.ablate(JOBS[0].prompt, []).logits
    assert 1e-4 < np.abs(rough - exact).max() < 0.2
    assert (rough.view(np.uint32) & 0xFFFF).any()
    assert scorer.describe(LABELS).notes[0].code == "rounding_unmeasured"


def test_a_quantised_checkpoint_gives_the_logits_of_its_rounded_weights(loaded, tmp_path):
    import torch
    from safetensors.torch import save_file

    folder = Path(shutil.copytree(loaded.name_or_path, tmp_path / "fp8"))
    tensors = dict(loaded.state_dict())
    for name, weight in loaded.state_dict().items():
        if name.endswith("_proj.weight"):
            tensors[name] = (weight * 64).to(torch.float8_e4m3fn)
            blocks = [size // 8 for size in weight.shape]
            tensors[f"{name}_scale_inv"] = torch.full(blocks, 1 / 64)
            weight.copy_(tensors[name].float() / 64)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(JaxfidError, match=r"quantised, by fp8\. Give it as hf:ID"):
        jaxfid.load(folder)
    found, wanted = (jaxfid.load(one).ablate(TEXTS[0]).logits for one in (f"hf:{folder}", loaded))
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_the_command_line_runs_checks_and_compares(cli, tiny_models):
    arguments = (f"models=[hf:{tiny_models[0]},{tiny_models[1]}]", "task.limit=3")
    assert "by transformers in float32" in cli(*arguments, "command=check").text
    run = cli(*arguments, "analyses=[]")
    columns = ["attribution", "delta_norm", "attention_rollout"]
    assert run.table("segments.parquet")[columns].notna().all(axis=None)
    again = cli(*arguments, "analyses=[]", "command=compare")
    assert again.table("segments.parquet").equals(run.table("segments.parquet"))
    assert "no longer" not in again.text


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"num_hidden_layers": 4}, "lacks the tensors model.layers.3"),
        ({"num_hidden_layers": 2}, "does not use: model.layers.2"),
        ({"intermediate_size": 64}, "other shapes"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "own"}, "remote code, which jaxfid never runs"),
        ({"transformers_weights": "other.safetensors"}, "takes its weights from other"),
        ({"attn_implementation": "someone/kernel"}, None),
    ],
)
def test_faulty_checkpoints_are_refused_and_their_code_is_never_run(
    tiny_models, tmp_path, fields, named
):
    folder = Path(shutil.copytree(tiny_models[0], tmp_path / "model"))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | code | fields))
    scorer = through_hf(folder, tmp_path)
    if named:
        with pytest.raises(JaxfidError, match=named):
            scorer.load()
    else:
        assert scorer.load().network.inner.config._attn_implementation == "eager"
        assert scorer.describe(LABELS).notes[0].code == "remote_code_ignored"
    assert not (tmp_path / "ran").exists()


def test_an_index_that_lists_a_pickle_is_refused(tiny_models, tmp_path):
    folder = Path(shutil.copytree(tiny_models[0], tmp_path / "model"))
    (folder / "model.safetensors").rename(folder / "part.bin")
    index = {"metadata": {}, "weight_map": {"lm_head.weight": "part.bin"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(JaxfidError, match=r"part\.bin\. Pickled"):
        through_hf(folder, tmp_path).load()


def test_scores_from_the_hubs_kernels_are_stored_apart(tiny_models, tmp_path, monkeypatch):
    scorer = through_hf(tiny_models[0], tmp_path)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    without = scorer.fingerprint()
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    assert scorer.fingerprint() != without


def test_a_model_that_reads_ahead_is_refused(small_tokenizer):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(small_tokenizer)
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.3, **TINY)
    with pytest.raises(JaxfidError, match="depends on the tokens after it"):
        jaxfid.TransformersScorer(transformers.BertLMHeadModel(config), tokenizer).load()
