"""The practical figure, against counts made by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from support.made_up import level, logits, model, rows
from support.simulated import typed

from jaxfid.auditing.top import Rule, best_rule
from jaxfid.library.arguments import run_for
from jaxfid.stats.shares import Choices


def test_rules_get_no_credit_for_luck_and_find_what_is_there():
    generator, owner, prompts = np.random.default_rng(0), np.arange(40).repeat(4), np.arange(40)

    def floor(telling):
        features = {f"feature {n}": generator.normal(size=(160, 1)) for n in range(6)}
        sizes = generator.normal(size=160) - telling * features["feature 4"][:, 0]
        rule = best_rule(Choices(owner, sizes, 40), {}, features, prompts)
        return rule.rule, rule.top1.mean()

    assert np.mean([floor(0)[1] for _ in range(12)]) == pytest.approx(0.25, abs=0.05)
    name, share = floor(50)
    assert name == Rule("fit", "feature 4") and share > 0.9


def tops(result, candidate, kept=lambda table: table):
    """Whether the tops agree, for each prompt that has all its values."""
    sizes = kept(result.segments).pivot(index=["row", "ordinal"], columns="model")["attribution"]
    whole = sizes[[candidate, "target"]].abs().astype(float)
    whole = whole[whole.notna().all(axis=1).groupby("row").transform("all")]
    found = whole.groupby("row").idxmax()
    return found[candidate] == found["target"], found["target"].str[1]


def test_a_candidate_that_only_finds_the_question_does_not_beat_the_rule(audit):
    def asking(name, r2):
        def change(values, text):
            gap = name == "patchy" and "0 has" in text and "part 1" not in text
            return values + np.array([np.nan if gap else 4.0 * ("Why" in text), 0])

        return model(name, r2, change=change)

    data = [row | {"question": f"Why {row['size']}."} for row in rows(180, 4)]
    candidates = [asking("patchy", 0.98), asking("shallow", 0)]
    result = audit(candidates, data, target=asking("target", 1), template="{text} {question}")
    table = level(result, "attribution")
    for name, count in (("patchy", 162), ("shallow", 180)):
        hits, places = tops(result, name)
        assert len(hits) == count
        assert table.loc[name, "top1"] == pytest.approx(hits.sum() / 180)
        assert table.loc[name, "top1_baseline"] == pytest.approx((places == 4).mean(), abs=0.03)
        assert table.loc[name, "top1_lo"] < hits.sum() / 180 <= table.loc[name, "top1_hi"]
    assert not table.loc["shallow", "beats_baseline"]
    assert result.top.query("candidate == 'patchy'")["unanswered"].tolist() == [18, 18]
    assert level(result, "prediction")["top1"].isna().all()

    rest = result.top.dropna(subset="without").set_index("candidate")
    assert set(rest["without"]) == {"the field “question”"}
    assert rest["beats_baseline"].to_dict() == {"patchy": True, "shallow": False}
    hits, _ = tops(result, "shallow", lambda table: table.query("field == 'text'"))
    assert rest.loc["shallow", "top1"] == pytest.approx(hits.mean())
    values = result.segments.query("field == 'text'").pivot(
        index=["row", "ordinal"], columns="model"
    )
    values = values["attribution"][["patchy", "target"]].astype(float).dropna()
    centred = values - values.groupby("row").transform("mean")
    assert rest.loc["patchy", "fidelity"] == pytest.approx(values.corr().iloc[0, 1] ** 2)
    assert rest.loc["patchy", "within"] == pytest.approx(centred.corr().iloc[0, 1] ** 2)

    sizes = result.segments.query("model == 'target'").set_index("field")["attribution"].abs()
    fields = result.drivers.query("kind == 'field'").set_index("name")
    assert fields["share"].to_dict() == pytest.approx(
        (sizes.groupby("field").sum() / sizes.sum()).to_dict()
    )
    assert (result.recommendation.model, result.recommendation.level) == ("patchy", "attribution")
    assert result.summary.startswith(result.recommendation.headline)
    assert typed(result).leader.candidate.tops[1].without == ("field", "question")


def test_a_candidate_with_no_values_for_a_field_is_not_said_to_ignore_it(audit):
    blind = model("blind", change=lambda values, text: values if "Why" in text else values * np.nan)
    data = [row | {"question": f"Why {row['size']}."} for row in rows(40)]
    result = audit([blind], data, template="{text} {question}")
    assert result.drivers.query("kind == 'field'")["candidate_share"].isna().tolist() == [True] * 2


def test_a_sample_of_the_segments_has_tops_only_where_it_holds_a_whole_prompt(audit):
    result = audit([model("a", 0.9)], settings={"ablation.sample": 120})
    sizes = result.segments.query("model == 'a'").groupby("row").size()
    assert result.top["prompts"].tolist() == [(sizes == 3).sum()]


def test_many_labels_are_about_the_one_that_the_target_chose(tmp_path):
    labels = list("abcde")

    def astray(values, text):
        """Differs on one prompt alone, and never in the first two labels."""
        return values - 9.0 * ("Item 7 has part 1" in text) * (np.arange(5) == best)

    data = pd.DataFrame(rows(60))
    chosen = np.array([logits(text, labels=5).argmax() for text in data["text"]])
    best = chosen[7]
    assert best > 1
    data["answer"] = np.where(data.index < 45, np.array(labels)[chosen], "a")
    swapped = model("swapped", labels=labels, change=lambda v, text: v[[0, 1, 2, 4, 3]])
    models = [model("target", labels=labels), model("astray", 1, labels, astray), swapped]
    options = {"labels": labels, "answer": "answer", "store": tmp_path}
    (result,) = run_for(models, data, options, {"target": "target", "analyses": []}).execute()
    verdict, tables = result.verdict, result.audit_tables
    assert verdict.worst[0] == (7, ("target", "astray"))

    def top(name, text, label):
        def odds(text):
            values = logits(text, labels=5)[[0, 1, 2, 4, 3] if name == "swapped" else range(5)]
            return values[label] - logsumexp(np.delete(values, label))

        parts = text.split(".")[:-1]
        return np.argmax([abs(odds(text) - odds(text.replace(part, ""))) for part in parts])

    same = [top("swapped", *two) == top("", *two) for two in zip(data["text"], chosen, strict=True)]
    table = tables["verdict"].query("level == 'attribution'").set_index("candidate")
    assert table.loc["swapped", "top1"] == pytest.approx(np.mean(same))
    assert table["swapped"].dropna().to_dict() == {"swapped": "“d” with “e”"}
    assert verdict.levels["attribution"].candidate("swapped").swapped == [["d", "e"]]
    assert "swaps “d” with “e”" in str(result.audit)

    written = result.study.segment_table("target").query("model == 'target' and ordinal == 1")
    assert written["explained"].tolist() == np.array(labels)[chosen].tolist()
    for text, label, found in zip(data["text"], chosen, written["attribution"], strict=True):
        before, after = (logits(t, labels=5) for t in (text, text.replace(text.split(".")[1], "")))
        odds = [side[label] - logsumexp(np.delete(side, label)) for side in (before, after)]
        assert found == pytest.approx(odds[0] - odds[1], abs=1e-4)

    said = result.study.prompt_table().pivot(index="row", columns="model", values="chosen")
    cells = (
        tables["confusion"]
        .query("candidate == 'swapped'")
        .set_index(["target_label", "candidate_label"])
    )
    assert cells["prompts"].to_dict() == said.value_counts(["target", "swapped"]).to_dict()
    assert tables["accuracy"].set_index("model")["accuracy"].to_dict() == pytest.approx(
        said.eq(data["answer"], axis=0).mean().to_dict()
    )


def test_a_swap_of_the_labels_that_vary_most_is_told_from_a_turn_and_from_an_opposite(audit):
    labels, spread = list("abc"), np.array([5, 0.3, 4])
    orders = {"target": [0, 1, 2], "swapped": [2, 1, 0], "turned": [1, 2, 0]}
    target, *others = (
        model(name, labels=labels, change=lambda values, text, at=at: (spread * values)[at])
        for name, at in orders.items()
    )
    others.append(model("opposite", labels=labels, change=lambda values, text: -spread * values))
    table = level(audit(others, labels=labels, target=target, unit="none"), "prediction")
    assert table.loc["swapped", "r"] < -0.5 and table["inverted"].all()
    assert table["swapped"].dropna().to_dict() == {
        "swapped": "“a” with “c”",
        "turned": "“a” with “b” with “c”",
    }


def released_sizes(folder, name):
    """Read with pandas alone: each user sentence's absolute attribution."""
    stem = folder / "boolq" / "sentence" / name
    tokens = pd.read_csv(f"{stem}_tokens.tsv.gz", sep="\t", dtype={"label": str})
    tokens = tokens.fillna({"seg_idx": -1}).assign(mass=np.exp(tokens["logprob"]))
    masses = tokens.groupby(["prompt_idx", "seg_idx", "label"])["mass"].sum(min_count=1).unstack()
    odds = np.log(masses["true"] / masses["false"])
    segments = pd.read_csv(f"{stem}_segment.tsv.gz", sep="\t").query("seg_idx >= 3")
    after = odds.reindex(pd.MultiIndex.from_frame(segments[["prompt_idx", "seg_idx"]]))
    return after.sub(odds.xs(-1, level="seg_idx"), level="prompt_idx").abs()


def test_the_released_top_sentence_and_its_floor(cli, published_dir):
    names = ["llama3.3-70b-instruct", "gpt-4o"]
    models = f"models=[published:{names[0]},published:{names[1]}]"
    run = cli(
        "task=boolq", models, "target=published:gpt-4o", "analyses=[]", "stand_in.enabled=false"
    )
    lines = run.json("verdict.json")["top"]["lines"]
    sizes = pd.concat([released_sizes(published_dir, name) for name in names], axis=1).sort_index()
    is_last = ~sizes.index.get_level_values("prompt_idx").duplicated(keep="last")
    for line, own, end in zip(lines, (sizes, sizes[~is_last]), ("last", "first"), strict=True):
        prompts = own.groupby("prompt_idx")
        whole = own[1].notna().groupby("prompt_idx").transform("all")
        answered = own[0].notna().groupby("prompt_idx").transform("all")
        tops = (own == prompts.transform("max"))[whole & (prompts[0].transform("size") > 1)]
        hits = (tops[0] & tops[1] & answered[tops.index]).groupby("prompt_idx").any()
        assert line["prompts"] == pytest.approx(len(hits), abs=3)
        assert line["top1"] == pytest.approx(hits.mean(), abs=0.002)
        rule = tops[1].groupby("prompt_idx").agg(end)
        assert line["top1_baseline"] == pytest.approx(rule.mean(), abs=0.005)
        assert line["rule"] == f"always the {end} segment"
        print(f"\ntop-1 {line['top1']:.4f}, by hand {hits.mean():.4f} on {len(hits)} prompts")
        print(f"its floor {line['top1_baseline']:.4f}, by hand {rule.mean():.4f}")
    verdict = run.table("verdict.csv").set_index("level").loc["attribution"]
    assert verdict["top1"] == pytest.approx(lines[0]["top1"])
