"""Whole runs through the command line: outputs, the store's keys, sweeps and mistakes."""

import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from support.api_servers import ApiServer, answering
from support.reference import GPT2, Reference, save_tiny

from jaxfid.config.presets import CONF, Presets
from jaxfid.core.errors import JaxfidError
from jaxfid.paper.analyses import chosen
from jaxfid.scorers.local.scorer import LocalScorer

QUICK = ("analyses=[]", "bootstrap.resamples=50")


@pytest.fixture
def models(tiny_models):
    return f"models=[{','.join(tiny_models)}]"


def scored(outcome):
    return [timing["scored"] for timing in outcome.json()["timings"]["models"].values()]


def custom(tmp_path, *texts):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return (
        "task=custom",
        f"task.path={path}",
        "task.template={text}",
        "task.labels=[yes,no]",
        *QUICK,
    )


def test_a_run_writes_the_promised_files(cli, models, tiny_models, data_dir):
    outcome = cli("+experiment=boolq_word", models, "task.limit=4", "ablation.sample=30")
    prompts, segments = outcome.table("prompts.parquet"), outcome.table("segments.parquet")
    assert ",".join(prompts).startswith("model,row,system,user,answer,log_odds,label_mass,")
    assert set(segments) >= {
        *("model", "row", "role", "ordinal", "start", "end", "text", "attribution", "delta_norm"),
        *("alignment", "attention_mean", "attention_max", "attention_rollout"),
    }
    assert (len(prompts), len(segments)) == (8, 60)
    # This task has no ids and no lists, and a template's own words come from no field.
    assert not segments.drop(columns=["id", "item", "field"]).isna().any().any()

    line, expected = segments.iloc[7], Reference(tiny_models[0])
    prompt = prompts.iloc[line.row]
    assert (line.role, prompt.user[line.start : line.end]) == ("user", line.text)
    log_odds = [
        np.subtract(*expected.label_log_probs(expected.forward(ids)[0], ["true", "false"]))
        for user in (prompt.user, prompt.user[: line.start] + prompt.user[line.end :])
        for ids in [expected.ids(expected.text(prompt.system, user))]
    ]
    assert prompt.log_odds == pytest.approx(log_odds[0], abs=1e-4)
    assert line.attribution == pytest.approx(log_odds[0] - log_odds[1], abs=1e-4)

    fidelity = outcome.table("fidelity.csv")
    assert ",".join(fidelity).startswith("task,surrogate,target,metric,statistic,value,lo,hi,n,")
    assert len(fidelity) == 2 * 17 * 4
    first, second = (own["attribution"] for _, own in segments.groupby("model"))
    attr = fidelity.query("metric == 'attr' and statistic == 'r'")
    np.testing.assert_allclose(attr["value"], np.corrcoef(first, second)[0, 1])
    for name in ("report.html", *(f"figures/heatmaps.{end}" for end in ("png", "pdf", "csv"))):
        assert (outcome.out / name).stat().st_size > 500
    manifest = outcome.json()
    assert manifest["models"][tiny_models[0]]["matmul_precision"] == "highest"
    assert manifest["config"]["ablation"]["sample"] == 30
    assert "top tokens are" in outcome.text


def test_only_what_is_new_is_scored(cli, tiny_models, models):
    first = cli(f"models=[{tiny_models[0]}]", "task.limit=3", *QUICK)
    assert first.table("fidelity.csv").empty
    (three,) = scored(first)
    assert scored(cli(models, "task.limit=3", *QUICK)) == [0, three]
    larger = cli(models, "task.limit=5", *QUICK)
    new = (larger.table("segments.parquet")["row"] >= 3).sum() // 2 + 2
    assert scored(larger) == [new, new]
    again = cli(models, "task.limit=5", *QUICK)
    assert scored(again) == [0, 0]
    pd.testing.assert_frame_equal(again.table("fidelity.csv"), larger.table("fidelity.csv"))


def test_anything_that_changes_the_numbers_is_a_miss(cli, tiny_models, tmp_path):
    folder = shutil.copytree(tiny_models[0], tmp_path / "model")
    arguments = (f"models=[{folder}]", "task.limit=1", *QUICK)
    assert scored(cli(*arguments)) != [0]
    assert scored(cli(f"models=[{tiny_models[0]}]", *arguments[1:])) == [0]
    for change in ("dtype=bfloat16", "task.template=Say: {text}", "ablation.rules=published"):
        assert scored(cli(*arguments, change)) != [0]
    template = folder / "chat_template.jinja"
    template.write_text("Hello. " + template.read_text())
    assert scored(cli(*arguments)) != [0]
    other = save_tiny(tmp_path / "other", seed=5, tokenizer=tiny_models[0])
    shutil.copy(f"{other}/model.safetensors", folder)
    assert scored(cli(*arguments)) != [0]


def test_a_damaged_part_is_named_and_scored_again(cli, models, tmp_path):
    cli(models, "task.limit=1", *QUICK)
    kept = set(tmp_path.rglob("scores/*/*.parquet"))
    whole = cli(models, "task.limit=2", *QUICK)
    part = min(set(tmp_path.rglob("scores/*/*.parquet")) - kept)
    part.write_bytes(part.read_bytes()[:-9])
    (part.parent / "model.json").write_text("{")
    mended = cli(models, "task.limit=2", *QUICK)
    assert part.name in mended.text
    assert 0 < sum(scored(mended)) <= max(scored(whole))
    pd.testing.assert_frame_equal(
        *(o.table("segments.parquet") for o in (mended, whole)), atol=1e-4
    )


def test_an_overlong_prompt_is_named_and_left_out_for_all(cli, tiny_models, tmp_path):
    task = custom(tmp_path, "Short. Fine.", "Long words go on. " * 220, "Also short.", "", "One")
    outcome = cli(f"models=[{GPT2},{tiny_models[0]}]", *task)
    assert outcome.table("prompts.parquet")["row"].tolist() == [0, 2, 4] * 2
    assert [line["row"] for line in outcome.json()["skipped"]] == [1, 3]
    assert "row 1 (too long for distilbert/distilgpt2" in outcome.text
    assert outcome.table("segments.parquet")["attribution"].notna().all()


def test_a_repeated_prompt_is_scored_once_and_reported_twice(cli, tiny_models, tmp_path):
    outcome = cli(f"models=[{tiny_models[0]}]", *custom(tmp_path, "Good. Bad.", "Good. Bad."))
    assert scored(outcome) == [3]
    values = outcome.table("segments.parquet")["attribution"].tolist()
    assert values[:2] == values[2:]


def test_text_stays_text(cli, tiny_models, tmp_path):
    cell = "{name} ${oc.env:HOME} {{ x }} =1+1"
    system = 'Say "yes", or ${no}, it\'s: [fine] \\d\\'
    arguments = (*custom(tmp_path, cell), "task.template=Q: {text}, a?", f"task.system={system}")
    line = cli(f"models=[{tiny_models[0]}]", *arguments).table("prompts.parquet").iloc[0]
    assert (line.system, line.user) == (system, f"Q: {cell}, a?")


@pytest.mark.parametrize("labels", ["yes, no", "true, false", "True, FALSE", "是, 否", "007, 1.50"])
def test_labels_stay_strings_in_yaml_and_overrides(labels, cli, tiny_models, tmp_path):
    (tmp_path / "mine" / "task").mkdir(parents=True)
    (tmp_path / "mine" / "model").mkdir()
    (tmp_path / "mine/model/own.yaml").write_text(f"id: {tiny_models[0]}\nfamily: mine\n")
    (tmp_path / "mine/task/own.yaml").write_text(
        f"defaults: [reviews, _self_]\nlabels: [{labels}]\nanswer: null\nlimit: 1\n"
    )
    common = (f"--config-dir={tmp_path / 'mine'}", "models=[own]", "ablation.unit=none", *QUICK)
    for choice in (["task=own"], [f"task.labels=[{labels}]", "task.answer=null", "task.limit=1"]):
        manifest = cli(*common, *choice).json()
        assert manifest["config"]["task"]["labels"] == labels.split(", ")
        assert manifest["models"]["own"]["family"] == "mine"


def test_each_system_prompt_is_computed_once(cli, tiny_models, tmp_path, monkeypatch):
    counts, close = [], LocalScorer.close

    def counting_close(scorer):
        counts.extend(engine.work.tokens for engine in scorer._engines.values())
        close(scorer)

    monkeypatch.setattr(LocalScorer, "close", counting_close)
    task = custom(tmp_path, *(f"Row {number}" for number in range(100)))
    cli(
        f"models=[{tiny_models[0]}]",
        *task,
        "ablation.unit=none",
        "task.system=" + "Judge it. " * 100,
    )
    assert 300 < counts[0] < 400 + 100 * 12


def test_a_sweep(cli, models):
    outcome = cli("-m", models, "task.limit=1", "ablation.unit=sentence,word", *QUICK)
    sentences, words = (outcome.table(f"{job}/segments.parquet") for job in (0, 1))
    assert 0 < len(sentences) < len(words)


def test_a_failed_job_leaves_the_sweep_running_and_frees_the_device(cli, tiny_models, monkeypatch):
    score = LocalScorer.score

    def failing_score(scorer, jobs, readout):
        yield from score(scorer, jobs[:1], readout)
        if scorer.name == tiny_models[0]:
            raise JaxfidError("the device gave out")
        yield from score(scorer, jobs[1:], readout)

    table = load_file(f"{tiny_models[0]}/model.safetensors")["model.embed_tokens.weight"].shape

    def weight_tables():
        return sum(array.shape == table for array in jax.live_arrays())

    monkeypatch.setattr(LocalScorer, "score", failing_score)
    before, (a, b) = weight_tables(), tiny_models
    outcome = cli(
        "-m", f"models=[{a}],[./absent],[{a},{b}],[{b}]", "task.limit=2", *QUICK, fails=True
    )
    assert "./absent" in outcome.text
    assert outcome.json("2/manifest.json")["failures"] == {a: "the device gave out"}
    assert set(outcome.table("2/prompts.parquet")["model"]) == {b}
    assert (outcome.out / "3" / "report.html").exists()
    assert weight_tables() <= before


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("ablation.unti=word", "ablation.unit"),
        ("+ablation.unti=word", "ablation.unit"),
        ("+modls=[a]", "models"),
        ("ablation.unit=wrd", "'word'"),
        ("ablation=word", "ablation"),
        ("task=bolq", "boolq"),
        ("+experiment=bolq_word", "boolq_word"),
        ("experiment=boolq_word", "+experiment"),
        ("task.limit=ten", "task.limit"),
        ("task.limit=0", "task.limit"),
        ("task.template={txt}", "'txt'"),
        ("task.template=${oc.env:HOME}", "oc.env:HOME"),
        ("task.answer=mood", "'mood'"),
        ("task.path=absent (1).csv", "absent (1).csv"),
        ("task.labels=[only]", "two or more labels"),
        ("task=custom", "task."),
        ("models=[./absent]", "./absent"),
        ("models=[opnai:gpt-4o]", "openai"),
        ("models=[]", "one or more models"),
        ("models=[a,a]", "twice"),
        ("models=gpt2", "models"),
        ("models=[{id:a,famly:b}]", "family"),
        ("models=[a", "models=[a"),
        ("target=absent", "target"),
        ("analyses=[heatmap]", "heatmaps"),
        ("command=compare", "command=run"),
        ("command=runn", "'run'"),
        ("dtype=float16", "bfloat16"),
        ("mesh.model=64", "mesh.model"),
        ("audit.bar=50", "between 0 and 1"),
        ("store=/dev/null/store", "/dev/null/store"),
        ("store=~nobody0/store", "~/NAME"),
        ("tasks=[reviews,reviews]", "same name"),
        ("word", "COMMAND is one of explain, run"),
    ],
)
def test_a_mistake_gets_a_short_message_that_names_it(argument, named, cli, models):
    text = cli(*[models] * (not argument.startswith("models")), argument, fails=True).text
    assert named in text
    assert len(text.strip().splitlines()) <= 2


def test_task_settings_are_never_dropped_or_inherited_silently(cli, models, tmp_path):
    assert "only task.limit" in cli(models, "+experiment=paper", "task.system=Hi", fails=True).text
    assert "task=custom" in cli(models, *custom(tmp_path, "Hi")[1:], fails=True).text


def test_compare_follows_the_models_settings(cli, tiny_models):
    def run(settings, *more, **options):
        entry = f"models=[{{id:{tiny_models[0]},name:m{settings}}}]"
        return cli(entry, "task.limit=1", *QUICK, *more, **options)

    templated = run("").table("prompts.parquet")
    assert "command=run" in run(",template:plain", "command=compare", fails=True).text
    assert "command=run" in run("", "command=compare", "dtype=bfloat16", fails=True).text
    assert not run(",template:plain").table("prompts.parquet").equals(templated)
    relabelled = run(",family:other", "command=compare", "dtype=float32")
    pd.testing.assert_frame_equal(relabelled.table("prompts.parquet"), templated)
    assert relabelled.json()["models"]["m"]["family"] == "other"


def test_an_attribution_never_mixes_two_passes(cli, tiny_models, tmp_path):
    """Other packing rounds the original differently, yet an edit that changes nothing is 0."""
    rows = custom(tmp_path, "So so. " * 40, "So so. So")
    task = (f"models=[{tiny_models[0]}]", *rows, "dtype=bfloat16")
    cli(*task, "ablation.unit=none", "engine.chunk=32")
    segments = cli(*task, "ablation.unit=word", "ablation.replacement=So").table("segments.parquet")
    unchanged = segments["text"].str.strip() == "So"
    assert (segments["attribution"][unchanged] == 0).all()
    assert (segments["attribution"][~unchanged] != 0).all()


def test_labels_with_one_first_token_have_no_direction(cli, tiny_models, tmp_path):
    task = (*custom(tmp_path, "Good. Bad."), "task.labels=[safe,safe-ish]", "analyses=[lens]")
    outcome = cli(f"models=[{tiny_models[0]}]", *task)
    segments = outcome.table("segments.parquet")
    assert segments["alignment"].isna().all()
    assert segments["attribution"].notna().all()
    assert "no readout direction" in outcome.text
    assert not (outcome.out / "figures" / "lens.csv").exists()


def test_a_reused_folder_keeps_no_old_verdict(cli, models, tiny_models, tmp_path):
    cli(models, "task.limit=4", "analyses=[accuracy]", f"target={tiny_models[0]}", "out=again")
    assert (tmp_path / "again" / "verdict.json").exists()
    (tmp_path / "again" / "figures" / "mine.png").touch()
    cli(models, "task.limit=4", *QUICK, "out=again")
    assert not (tmp_path / "again" / "verdict.json").exists()
    assert [path.name for path in (tmp_path / "again" / "figures").iterdir()] == ["mine.png"]


def test_a_label_that_is_never_listed_is_warned_of_early_and_fails_the_run(cli, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    with ApiServer(answering("positive", "neg")) as server:
        arguments = ("models=[openai:mock]", f"api.base_url={server.url}/v1", "task.limit=12")
        text = cli(*arguments, *QUICK, fails=True).text
    assert "has not listed negative in its first 40 replies" in text
    assert "gave log-odds for no prompt" in text


def test_a_spent_budget_spares_later_tasks(cli, tiny_models, data_dir, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    with ApiServer(answering("true", "false")) as server:
        arguments = (f"models=[{tiny_models[0]},openai:mock]", f"api.base_url={server.url}/v1")
        tasks = ("tasks=[boolq,reviews]", "task.limit=1", "budget.max_calls=2")
        outcome = cli(*arguments, *tasks, *QUICK, fails=True)
    assert outcome.table("prompts.parquet")["task"].tolist() == ["boolq", "reviews"]
    assert outcome.json()["api_spend"]["total"]["calls"] == 2


def test_the_tests_short_cuts_compose_as_hydra_does(cli, monkeypatch):
    seen = []
    monkeypatch.setattr("jaxfid.cli.commands.execute", lambda space, _: seen.append(space))
    for arguments in (["task=race", "task.limit=3"], ["task=race"], ["+experiment=boolq_word"]):
        for the_whole_way in ([], ["hydra.job.name=jaxfid"]):
            cli(*arguments, "out=same", *the_whole_way)
        assert seen[-2].settings == seen[-1].settings


def test_help(cli):
    text = cli("--help").text
    assert "boolq_word" in text
    assert "unit: sentence" in text


@pytest.mark.slow
@pytest.mark.parametrize("group", ["experiment", "pool"])
def test_every_preset_is_valid(group, cli, monkeypatch):
    seen = []
    monkeypatch.setattr("jaxfid.cli.commands.execute", lambda space, _: seen.append(space))
    # Hydra would compose every job once beforehand, and again to run it.
    monkeypatch.setattr("hydra.plugins.sweeper.Sweeper.validate_batch_is_legal", lambda *_: None)
    names = sorted(path.stem for path in (CONF / group).glob("*.yaml"))
    cli("-m", f"+{group}={','.join(names)}")
    assert len(seen) == len(names)
    for workspace in seen:
        assert workspace.tasks()
        assert chosen(workspace.settings.analyses)
        assert all("/" in model.id or ":" in model.id for model in workspace.entries.values())


def test_every_model_preset_is_valid():
    presets = Presets()
    assert all(presets.model(name).family for name in presets.files("model"))
