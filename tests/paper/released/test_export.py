"""`command=export`: the authors' layout, and reading it back."""

import json

import numpy as np
import pandas as pd
import pytest

QUICK = ("analyses=[]", "bootstrap.resamples=20")


def tsv(folder, name):
    return pd.read_csv(folder / f"{name}.tsv.gz", sep="\t", dtype={"label": str, "token": str})


@pytest.mark.parametrize(
    ("task", "unit", "scope"),
    [
        ("boolq", "sentence", "all"),
        ("anli_r1", "sentence", "user"),
        ("winogrande", "sentence", "system"),
        ("race", "sentence", "user"),
        ("lambada", "word", "user"),
        ("boolq", "none", "user"),
    ],
)
def test_an_export_reads_back_as_the_same_scores(task, unit, scope, cli, tiny_models, data_dir):
    study = (f"task={task}", "task.limit=3", f"ablation.unit={unit}", f"ablation.scope={scope}")
    model = (f"models=[{tiny_models[0]}]", "ablation.sample=12")
    run = cli(*study, *model, *QUICK)
    export = cli("command=export", *study, *model)
    back = cli(*study, "models=[published:all]", f"published.path={export.out}", *QUICK)
    signals = ["attribution", "delta_norm", "alignment", "attention_mean", "attention_rollout"]
    for name, columns in {
        "prompts.parquet": ["row", "log_odds", *["answer"] * (unit != "none")],
        "segments.parquet": ["row", "role", "ordinal", *signals],
    }.items():
        ours, read = (one.table(name)[columns] for one in (run, back))
        pd.testing.assert_frame_equal(read, ours, check_dtype=False, rtol=0, atol=1e-5)


@pytest.mark.parametrize("task", ["boolq", "anli_r3", "winogrande"])
def test_a_released_model_is_exported_as_it_came(task, cli, published_dir):
    arguments = (f"task={task}", "models=[published:gpt-4o]", "ablation.scope=all", "task.limit=60")
    folders = [
        root / task / "sentence" for root in (cli("command=export", *arguments).out, published_dir)
    ]
    ours, theirs = (tsv(folder, "gpt-4o_segment").query("prompt_idx < 60") for folder in folders)
    pd.testing.assert_frame_equal(ours.iloc[:, :4], theirs)
    keys = ["prompt_idx", "seg_idx", "kind", "label", "token"]
    ours, theirs = (
        tsv(folder, "gpt-4o_tokens").query("prompt_idx < 60").dropna(subset="logprob")
        for folder in folders
    )
    ours, theirs = (one.sort_values(keys, ignore_index=True) for one in (ours, theirs))
    pd.testing.assert_frame_equal(ours, theirs)


def test_formulas_stay_text_and_numbers_stay_numbers(cli, tiny_models, tmp_path):
    rows = [{"text": f"One. Two. Say {word}"} for word in ("=SUM(A1)", "@cmd", "word")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ("task=lambada", "task.path=rows.jsonl", f"models=[{tiny_models[0]}]")
    cli(*arguments, *QUICK)
    export = cli("command=export", *arguments)
    lines = tsv(export.out / "lambada" / "sentence", "tiny-a_segment")
    assert lines["answer"].unique().tolist() == ["'=SUM(A1)", "'@cmd", "word"]
    assert lines["orig_completion_logprob"].dtype == np.float64
    back = cli("task=lambada", "models=[published:all]", f"published.path={export.out}", *QUICK)
    assert back.table("prompts.parquet")["answer"].tolist() == ["=SUM(A1)", "@cmd", "word"]


def test_export_scores_nothing(cli, tiny_models):
    assert "command=run" in cli("command=export", f"models=[{tiny_models[0]}]", fails=True).text
