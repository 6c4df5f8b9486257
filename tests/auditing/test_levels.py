"""Outcomes, ranks and baselines of made-up models, whose true fidelity is known."""

import json
import re
import tracemalloc
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from support.api_servers import KEY, ApiServer
from support.equations import equation_22
from support.made_up import LABELS, level, logits, model, rows
from support.sampled import giving_log_odds
from support.simulated import codes, typed
from support.studies import study_of

from jaxfid.auditing.levels import Gap
from jaxfid.auditing.verdict import judge
from jaxfid.config.presets import Presets
from jaxfid.config.settings import Settings
from jaxfid.report import columns
from jaxfid.study.fidelity import Comparison


def test_outcomes_and_ranks_follow_the_truth(audit, tmp_path):
    flipped = model("flipped", change=lambda values, text: -values)
    result = audit(
        [model("poor", 0.1), flipped, model("good", 0.9)], rows(180), out=tmp_path / "out"
    )
    for name in ("prediction", "attribution"):
        table = level(result, name)
        assert table["outcome"].to_dict() == {
            "good": "qualifies",
            "poor": "fails",
            "flipped": "fails",
        }
        assert table["rank"].tolist() == [1, 2, 3]
        assert table["inverted"].tolist() == [False, False, True]
        assert table.loc["flipped", "value"] == pytest.approx(1)
    odds = result.prompts.pivot(index="row", columns="model", values="log_odds")
    good = level(result, "prediction").loc["good"]
    assert good["value"] == pytest.approx(odds.corr().loc["good", "target"] ** 2)
    assert good["same_label"] == pytest.approx((odds["good"] * odds["target"] > 0).mean())
    # One time in twenty, chance reaches about 3.84 / n.
    assert 0.007 < good["floor_shuffled"] < 0.05
    assert "inverted" in codes(result)
    written = json.loads((tmp_path / "out" / "verdict.json").read_text())["levels"]
    assert [one["outcome"] for one in written.values()] == ["qualifies"] * 2 + ["not measured"]
    unmeasured = written["cross-level"]["candidates"][0]
    assert [unmeasured[key] for key in ("value", "rank", "coverage", "ceiling")] == [None] * 4


def test_one_entry_adds_a_column_everywhere(audit, monkeypatch, tmp_path):
    twice = columns.Column("twice", lambda c, _: 2 * c.value, "", "Twice", decides=True)
    monkeypatch.setattr(columns, "COLUMNS", [*columns.COLUMNS, twice])
    audit([model("copy")], out=tmp_path / "out")
    table = pd.read_csv(tmp_path / "out" / "verdict.csv")
    assert table.columns[-1] == "twice" and table["twice"][0] == pytest.approx(2)
    assert '"twice"' in (tmp_path / "out" / "verdict.json").read_text()
    for page in ("report.html", "verdict.tex"):
        assert "Twice" in (tmp_path / "out" / page).read_text()


def test_inverted_or_swapped_labels_never_qualify_by_rv(audit, tmp_path):
    labels = ["a", "b", "c", "d"]
    result = audit(
        [
            model("flipped", labels=labels, change=lambda values, text: -values),
            model("swapped", labels=labels, change=lambda values, text: values[[0, 1, 3, 2]]),
            model("good", 0.9, labels),
        ],
        rows(180),
        labels=labels,
        out=tmp_path,
    )
    assert "fails, inverted" in (tmp_path / "report.html").read_text()
    for name in ("prediction", "attribution"):
        table = level(result, name)
        assert set(table["statistic"]) == {"rv"}
        assert table.loc["swapped", "value"] == pytest.approx(1)
        assert table["outcome"].tolist() == ["qualifies", "fails", "fails"]
        assert table["inverted"].tolist() == [False, True, True]
    assert set(result.breakdown.query("candidate == 'swapped'")["outcome"]) <= {
        "fails",
        "undecided",
    }


def test_skipping_the_hard_prompts_gains_no_rank(audit):
    def hard(text):
        return "0 has" in text or "5 has" in text

    def shaky(values, text):
        return 0.95 * values + logits(text, "slip") * (3 if hard(text) else 0.3)

    evasive = model("evasive", change=lambda v, t: [np.nan, 0] if hard(t) else shaky(v, t))
    result = audit([model("honest", change=shaky), evasive], rows(100), unit="none")
    table = level(result, "prediction")
    assert table.loc["evasive", "lo"] > table.loc["honest", "hi"]
    assert table["rank"].tolist() == [1, 1]
    odds = result.prompts.pivot(index="row", columns="model", values="log_odds").dropna()
    line = table.loc["honest"]
    assert (line["rival"], line["shared_n"]) == ("evasive", 80)
    assert line["shared_value"] == pytest.approx(odds.corr().loc["honest", "target"] ** 2)
    assert table.loc["evasive", "coverage"] == 0.8
    assert typed(result).levels["attribution"].candidate("honest").reason is Gap.NO_EDITS


def test_a_higher_figure_can_have_a_lower_rank(audit):
    def slipping(size):
        def change(values, text):
            hard = "0 has" in text or "5 has" in text
            return values + logits(text, f"slip {size}") * (2 if hard else size)

        return change

    def evasive(values, text):
        return [np.nan, 0] if "0 has" in text or "5 has" in text else slipping(0.5)(values, text)

    models = [model("evasive", change=evasive), model("honest", change=slipping(0.2))]
    result = audit(models, rows(100), unit="none")
    table = level(result, "prediction")
    assert table["rank"].to_dict() == {"honest": 1, "evasive": 2}
    assert table.loc["evasive", "value"] > table.loc["honest", "value"]
    odds = result.prompts.pivot(index="row", columns="model", values="log_odds").dropna()
    shared = odds.corr()["target"] ** 2
    rival = typed(result).levels["prediction"].candidate("evasive").rival
    assert rival == pytest.approx(("honest", shared["evasive"], shared["honest"], 80))


@pytest.mark.slow
@pytest.mark.parametrize(("labels", "usable"), [(LABELS, 40), (["a", "b", "c", "d"], 5)])
def test_one_figure_has_one_interval(audit, tmp_path, labels, usable):
    data = pd.DataFrame(rows(60)).assign(kind="all")
    listed = tuple(f"Item {row} " for row in range(usable))

    def sparse(values, text):
        return values if text.strip().startswith(listed) else np.r_[np.nan, values[1:]]

    result = audit([model("sparse", 0.6, labels, sparse)], data, labels, by=["kind"], out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    for metric in ("pred", "attr"):
        lines = [
            result.fidelity.query("surrogate == 'sparse' and statistic in ('r2', 'rv')"),
            result.verdict,
            result.breakdown.query("by == 'kind'"),
        ]
        table, verdict, group = (
            one.loc[one["metric"] == metric, ["value", "lo", "hi"]].iloc[0].tolist()
            for one in lines
        )
        assert verdict == pytest.approx(table, abs=1e-9) and group == pytest.approx(table, abs=1e-9)
        assert table[1] <= 0.6 <= table[2]
        shown = np.array(re.findall(r"\[([\d.]+), ([\d.]+)\]", page), float)
        assert (abs(shown - table[1:]).max(1) <= 0.005).sum() >= 3


@pytest.mark.slow
def test_many_labels_take_little_memory_and_swaps_are_still_found(audit, tmp_path):
    labels = [f"intent {number}" for number in range(200)]
    order = [*range(198), 199, 198]
    models = [
        model("swapped", labels=labels, change=lambda values, text: values[order]),
        model("unrelated", 0, labels),
    ]
    options = {"unit": "none", "settings": {"analyses": [], "bootstrap.resamples": 200}}
    tracemalloc.start()
    result = audit(models, rows(60, 1), labels, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # One array of each draw's label x label sums would take 64 MB.
    assert peak < 50e6
    table = level(result, "prediction")
    assert table["inverted"].to_dict() == {"unrelated": False, "swapped": True}
    totals = result.prompts.set_index("model").filter(like="log_prob_")
    x, y = (totals.loc[name].to_numpy() for name in ("unrelated", "target"))
    expected = equation_22(*(one - one.mean(1, keepdims=True) for one in (x, y)))
    assert table.loc["unrelated", "value"] == pytest.approx(expected)
    assert table.loc["unrelated", "lo"] < 0.05 and expected > 0.7


def test_what_the_last_sentence_explains_is_the_floor_and_is_removed(audit):
    def leaning(name):
        return model(name, 0, change=lambda v, text: v + np.array([12 * ("part 2" in text), 0]))

    data = [" ".join(f"Item {row} has part {p}." for p in (0, 1, 9, 2)) for row in range(60)]
    result = audit([leaning("copy")], data, target=leaning("other"))
    line = level(result, "attribution").loc["copy"]
    values = result.segments.pivot(index=["row", "ordinal"], columns="model", values="attribution")
    last = values.index.get_level_values("ordinal") == 3
    left = values - values.groupby(last).transform("mean")
    assert line["surface"].startswith(("being last", "position"))
    # The target's log-odds are the sum of its four terms, and so give a quarter of what is left.
    by_place = np.corrcoef(last, values["other"])[0, 1] ** 2
    assert line["floor_surface"] == pytest.approx(by_place + (1 - by_place) / 4, abs=0.01)
    r = left.corr().iloc[0, 1]
    assert line["value"] == pytest.approx(values.corr().iloc[0, 1] ** 2) and line["lo"] > 0.5
    assert abs(r) < 0.15 and line["beyond_floor_hi"] < 0.1
    assert (line["outcome"], line["held_back"]) == ("fails", "baseline")
    assert "baseline" in codes(result)


def test_prompts_of_unknown_confidence_are_a_group_of_their_own(audit):
    sure = model("sure", change=lambda v, text: [0, np.nan] if "0 has" in text else v)
    result = audit([model("a", 0.5)], rows(100), target=sure, unit="none")
    groups = result.breakdown.set_index("group")
    assert groups["in_group"].tolist() == [30, 30, 30, 10]
    assert groups["prompts"].tolist() == [30, 30, 30, 0]
    assert groups.loc["unknown", "outcome"] == "not measured"


def test_fixed_text_is_reported_apart(audit):
    def obeying(name):
        return model(name, 0, change=lambda v, text: v + np.array([9 * ("yes or no" in text), 0]))

    options = {"target": obeying("other"), "template": "{text} Answer yes or no."}
    for unit, rows_of_its_own in (("sentence", 180), ("word", 900)):
        result = audit([obeying("copy")], unit=unit, **options)
        line = level(result, "attribution").loc["copy"]
        own = result.segments.query("field == 'text'")
        values = own.pivot(index=["row", "ordinal"], columns="model", values="attribution")
        assert line["outcome"] == "fails" and line["value"] < 0.05
        assert line["n"] <= len(values) == rows_of_its_own
        assert result.fidelity.query("metric == 'attr' and statistic == 'r2'")["value"].min() > 0.5
        if unit == "sentence":
            assert line["value"] == pytest.approx(values.corr().iloc[0, 1] ** 2)


WORDS = ["".join(letters) for letters in product("abcdefg", repeat=3)]


def test_an_instruction_with_a_name_in_it_is_part_of_the_baseline(audit):
    def obeying(name):
        return model(name, 0, change=lambda v, text: v + np.array([12 * ("Dear" in text), 0]))

    def text(row):
        parts = [f"{' '.join(np.roll(WORDS, -row)[at::70])}." for at in range(3)]
        parts.insert(row % 4, f"Dear {WORDS[row].upper()} answer yes or no.")
        return " ".join(parts)

    result = audit([obeying("copy")], list(map(text, range(60))), target=obeying("other"))
    line = level(result, "attribution").loc["copy"]
    assert line["value"] > 0.8 and line["beyond_floor"] < 0.05 and line["outcome"] == "fails"


def test_a_copy_qualifies_on_many_short_questions_about_a_few_passages(audit):
    def answering(name):
        return model(name, change=lambda values, text: logits(text.replace(".", "")))

    passages = [f"{' '.join(WORDS[at::30])}. {' '.join(WORDS[at + 10 :: 30])}." for at in range(8)]
    data = [f"{passages[row % 8]} Does it mention {WORDS[row]}?" for row in range(200)]
    result = audit([answering("copy")], data, target=answering("target"))
    assert result.verdict["outcome"][:2].tolist() == ["qualifies"] * 2


def words(row, at=0):
    return " ".join(WORDS[(row * step + at) % len(WORDS)] for step in (1, 2, 3, 5, 11)) + "x."


def test_instructions_that_take_turns_are_no_evidence(audit):
    def obeying(name, r2):
        def change(values, text):
            return values + sum(12 * logits(order) for order in orders if order in text)

        return model(name, r2, change=change)

    orders = [f"Be {word.upper()}." for word in WORDS[:40]]
    data = [f"{words(row)} {orders[row % 40]} {words(row, 1)}" for row in range(200)]
    result = audit([obeying("other", 0), obeying("good", 0.8)], data, target=obeying("target", 1))
    table = level(result, "attribution")
    assert table["value"].min() > 0.9
    assert table["outcome"].to_dict() == {"good": "qualifies", "other": "fails"}
    assert table.loc["other", "held_back"] == "recurring text" and "recurring_text" in codes(result)
    own = result.segments[~result.segments["text"].str.startswith("Be ")]
    values = own.pivot(index=["row", "ordinal"], columns="model", values="attribution")
    assert table.loc["good", "unshared"] == pytest.approx(values.corr().loc["good", "target"] ** 2)


@pytest.mark.parametrize(("pool", "outcome"), [(40, "undecided"), (250, "qualifies")])
def test_where_all_text_recurs_each_text_counts_once(audit, pool, outcome):
    random = np.random.default_rng(0)
    data = [" ".join(map(words, random.choice(pool, 5, replace=False))) for _ in range(200)]
    line = level(audit([model("good", 0.9)], data), "attribution").loc["good"]
    assert line["outcome"] == outcome and pd.isna(line["more_prompts"])


@pytest.mark.parametrize("count", [60, 200])
def test_one_varying_segment_cannot_show_which_text_drives(audit, count):
    data = [words(row) for row in range(count)]
    result = audit([model("copy")], data, template="{text} Answer yes or no.")
    line = level(result, "attribution").loc["copy"]
    assert line[["outcome", "held_back"]].tolist() == ["undecided", "one segment"]
    assert pd.isna(line["more_prompts"])
    values = result.segments.query("model == 'target' and field == 'text'")["attribution"]
    answers = result.prompts.query("model == 'target'")["log_odds"]
    assert np.ptp(answers.to_numpy() - values.to_numpy()) < 1e-4
    assert "one_segment" in codes(result)
    if count == 200:
        assert result.recommendation.caution.code == "one_segment"
        assert "ablation.unit=word" in result.recommendation.next_step
        finer = audit([model("copy")], data, template="{text} Answer yes or no.", unit="word")
        assert level(finer, "attribution").loc["copy", "outcome"] == "qualifies"


def test_an_audit_of_fixed_text_alone_gives_its_figure_and_no_outcome(audit):
    data = [{"text": "Be brief. Be kind. Be right."} | {"size": size} for size in range(40)]
    result = audit([model("copy")], data, template="{text} Item {size}.", fields=["text"])
    line = level(result, "attribution").loc["copy"]
    assert line["outcome"] == "not measured" and "fixed text" in line["reason"]
    assert line["fixed"] == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_too_few_subsets_give_no_verdict_and_enough_give_the_truth(audit):
    def line(subsets):
        options = {"method": "subsets", "subsets": subsets}
        result = audit([model("near", 0.81)], rows(30, 24), **options)
        return level(result, "attribution").loc["near"], result

    few, result = line(16)
    assert few["value"] < 0.5 and few[["outcome", "held_back"]].tolist() == [
        *("undecided", "few subsets")
    ]
    assert "few_subsets" in codes(result)
    assert line(48)[0][["value", "known"]].tolist() == pytest.approx([0.81, 1], abs=0.05)


def test_a_candidate_that_follows_only_length_does_not_qualify(audit):
    def by_length(name, slip):
        return model(name, 0, change=lambda v, text: slip * v + [len(text) / 20 - 5, 0])

    data = [f"{row}" + " word" * row for row in range(80)]
    result = audit([by_length("copy", 0.5)], data, target=by_length("long", 0.1), unit="none")
    assert level(result, "prediction").loc["copy", "floor_surface"] > 0.95
    assert level(result, "prediction").loc["copy", "surface"] == "length"
    assert level(result, "prediction").loc["copy", "held_back"] == "baseline"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*repeat an earlier prompt")
@pytest.mark.parametrize(("count", "copies"), [(1, 1), (2, 1), (3, 1), (12, 1), (12, 4)])
def test_few_prompts_give_no_verdict_and_no_rank(audit, tmp_path, count, copies):
    result = audit([model("a", 0.99), model("b", 0.1)], rows(count) * copies, out=tmp_path / "o")
    table = level(result, "attribution")
    assert set(table["outcome"]) == {"undecided"}
    assert table["rank"].isna().all()
    assert set(table["more_prompts"]) == {30 - count}
    assert "few_prompts" in codes(result)
    assert not result.verdict["inverted"].any()
    assert "nan" not in result.summary


def test_a_constant_candidate_is_not_measured(audit):
    result = audit([model("flat", change=lambda values, text: np.zeros(2))])
    assert set(result.verdict["outcome"]) == {"not measured"}
    assert result.verdict["reason"].notna().all() and typed(result).leader is None
    assert "it is constant" in result.recommendation.headline


def test_one_label_on_every_row_is_said_to_be_constant(audit):
    stuck = model("stuck", 0.4, change=lambda values, text: values + np.array([20, 0]))
    result = audit([stuck, model("poor", 0.06)], rows(48))
    lines = result.verdict.query("candidate == 'stuck' and level != 'cross-level'")
    assert lines["held_back"].tolist() == ["constant"] * 2 and set(lines["constant"]) == {"yes"}
    assert lines["more_prompts"].isna().all() and lines["rank"].isna().all()
    assert "it is constant: it answers “yes” on every prompt" in result.summary


@pytest.mark.slow
def test_the_breakdown_finds_the_group_where_it_fails(audit):
    data = [{"text": f"Case {n}.", "kind": "rare" if n < 40 else "usual"} for n in range(400)]
    data = pd.DataFrame(data).assign(size=range(400), stars=lambda table: table["size"] % 11)
    rare = set(data["text"][:40])
    patchy = model("patchy", change=lambda v, text: -v if text in rare else v)
    result = audit([patchy], data, by=["kind", "size", "stars"], unit="none", bar=0.3)
    groups = dict(list(result.breakdown.set_index("group").groupby("by")))
    assert groups["kind"]["outcome"].to_dict() == {"rare": "fails", "usual": "qualifies"}
    assert groups["size"].index.tolist() == ["0 to 99", "100 to 199", "200 to 299", "300 to 399"]
    assert groups["stars"].index.tolist() == [str(n) for n in range(11)]
    assert groups["kind"].loc["rare", "inverted"] and "inverted_group" in codes(result)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_ceiling_is_what_a_noiseless_copy_reaches(audit, monkeypatch, tmp_path):
    seen = set()

    def respond(call):
        again = call.user in seen
        seen.add(call.user)
        values = logits(call.user) + logits(call.user, f"call {again}")
        return call.listing(list(zip(LABELS, values - np.logaddexp(*values), strict=True)))

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ApiServer(respond) as server:
        api = {"base_url": server.url + "/v1", "repeat": True, "concurrency": 1}
        options = {
            "unit": "none",
            "bar": 0.7,
            "out": tmp_path / "out",
            "settings": {"api": api, "analyses": []},
        }
        result = audit([model("copy")], rows(300, 1), target="openai:noisy", **options)
    line = level(result, "prediction").loc["copy"]
    assert line["ceiling"] == pytest.approx(0.5, abs=0.1)
    assert line["value"] == pytest.approx(0.5, abs=0.1)
    assert line["self_agreement"] == pytest.approx(line["ceiling"] ** 2)
    assert "noisy_target" in codes(result)
    assert (tmp_path / "out" / "figures" / "self_agreement.csv").exists()
    assert "<span>Ceiling" in (tmp_path / "out" / "report.html").read_text()


def test_an_audit_of_the_released_gpt_4o(cli, published_dir):
    run = cli("task=boolq", "models=[published:all]", "target=published:gpt-4o", "analyses=[]")
    table = run.table("verdict.csv").set_index(["level", "candidate"])
    for key, value, n, outcome in [
        (("prediction", "published:llama3.1-70b-instruct"), 0.8416, 3046, "qualifies"),
        (("attribution", "published:llama3.1-70b-instruct"), 0.6432, 14721, "qualifies"),
        (("cross-level", "published:qwen2.5-7b-instruct"), 0.3979, 15557, "fails"),
    ]:
        assert table.loc[key, "value"] == pytest.approx(value, abs=5e-5)
        assert (table.loc[key, "n"], table.loc[key, "outcome"]) == (n, outcome)
    assert (table.loc["prediction", "outcome"] == "qualifies").sum() == 10
    reason = table.loc[("attribution", "published:qwen2.5-7b-instruct"), "reason"]
    assert reason in (run.out / "report.html").read_text()
    # There is no text, so the floor cannot claim to know lengths.
    assert not table["surface"].str.contains("length").any()
    line = table.loc["cross-level", "published:qwen2.5-7b-instruct"]
    assert line["value"] < line["floor_surface"] and line["beyond_floor"] < 0.1
    assert (run.out / "report.html").stat().st_size < 1_000_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "knows"), [("winogrande", "gpt-4-1"), ("boolq", "llama3.3-70b-instruct")]
)
def test_released_log_odds_that_never_read_the_deleted_text_fail(task, knows, published_dir):
    """Each deletion takes all of them; on BoolQ, the share that best suits its position."""
    study = study_of(Presets().task(task), models=["published:gpt-4o", f"published:{knows}"])
    target, real = study.models.values()
    whole = real.log_odds[real.owner]
    terms = pd.DataFrame({"xy": whole * target.attribution, "xx": whole**2})
    terms = terms.mask(terms["xy"].isna(), 0, axis=0)
    sums = terms.groupby([study.segments["ordinal"], study.segments["count"]]).transform("sum")
    share = (sums["xy"] / sums["xx"]).fillna(0).to_numpy() if task == "boolq" else 1
    edited = whole * (1 - share)
    blind = giving_log_odds(real, np.r_[real.log_odds, edited])
    study = replace(study, models={"target": target, "blind": blind, "real": real})
    edits = judge(Comparison(study, "target"), "target", Settings()).levels["attribution"]
    blind, real = edits.candidate("blind"), edits.candidate("real")
    assert blind.value > 0.5 and blind.outcome == "fails" and blind.beyond.hi < 0.05
    assert real.outcome == ("qualifies" if task == "boolq" else "undecided")
