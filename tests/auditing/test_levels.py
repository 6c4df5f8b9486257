"""Outcomes, ranks and baselines of made-up models, whose true fidelity is known."""

import json
import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from support.api_servers import KEY, ApiServer
from support.equations import equation_22
from support.made_up import LABELS, level, logits, model, rows
from support.simulated import codes, typed

from jaxfid.auditing.levels import Gap


def test_outcomes_and_ranks_follow_the_truth(audit, tmp_path):
    flipped = model("flipped", change=lambda values, text: -values)
    result = audit([model("poor", 0.1), flipped, model("good", 0.9)], out=tmp_path / "out")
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
    assert 0.02 < good["floor_shuffled"] < 0.15
    assert "inverted" in codes(result)
    written = json.loads((tmp_path / "out" / "verdict.json").read_text())["levels"]
    assert [one["outcome"] for one in written.values()] == ["qualifies"] * 2 + ["not measured"]
    unmeasured = written["cross-level"]["candidates"][0]
    assert [unmeasured[key] for key in ("value", "rank", "coverage", "ceiling")] == [None] * 4


def test_inverted_or_swapped_labels_never_qualify_by_rv(audit, tmp_path):
    labels = ["a", "b", "c", "d"]
    result = audit(
        [
            model("flipped", labels=labels, change=lambda values, text: -values),
            model("swapped", labels=labels, change=lambda values, text: values[[0, 1, 3, 2]]),
            model("good", 0.9, labels),
        ],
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
    assert table.loc["evasive", "coverage"] == 0.8 and "low_coverage" in codes(result)
    assert typed(result).levels["attribution"].candidate("honest").reason is Gap.NO_EDITS


def test_a_higher_figure_with_a_lower_rank_is_explained(audit, tmp_path):
    def slipping(size):
        def change(values, text):
            hard = "0 has" in text or "5 has" in text
            return values + logits(text, f"slip {size}") * (2 if hard else size)

        return change

    def evasive(values, text):
        return [np.nan, 0] if "0 has" in text or "5 has" in text else slipping(0.5)(values, text)

    models = [model("evasive", change=evasive), model("honest", change=slipping(0.2))]
    result = audit(models, rows(100), unit="none", out=tmp_path / "out")
    table = level(result, "prediction")
    assert table["rank"].to_dict() == {"honest": 1, "evasive": 2}
    assert table.loc["evasive", "value"] > table.loc["honest", "value"]
    odds = result.prompts.pivot(index="row", columns="model", values="log_odds").dropna()
    shared = odds.corr()["target"] ** 2
    rival = typed(result).levels["prediction"].candidate("evasive").rival
    assert rival == pytest.approx(("honest", shared["evasive"], shared["honest"], 80))
    (note,) = (note for note in result._results.audit.notes if note.code == "outranked")
    assert re.findall(r"0\.\d+", note)[1:] == [f"{value:.2f}" for value in rival[1:3]]
    assert f"<td>{shared['honest']:.3f}<td>80" in (tmp_path / "out" / "report.html").read_text()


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
    assert line["surface"].startswith("being last")
    assert line["floor_surface"] == pytest.approx(
        np.corrcoef(last, values["other"])[0, 1] ** 2, abs=0.01
    )
    r = left.corr().iloc[0, 1]
    assert line["beyond_floor"] == pytest.approx(max(r, 0) ** 2, abs=0.01)
    assert line["beyond_floor_hi"] < 0.1 and line["outcome"] == "qualifies"
    assert "not_above_baseline" in codes(result)


def test_prompts_of_unknown_confidence_are_a_group_of_their_own(audit):
    sure = model("sure", change=lambda v, text: [0, np.nan] if "0 has" in text else v)
    result = audit([model("a", 0.5)], rows(100), target=sure, unit="none")
    groups = result.breakdown.set_index("group")
    assert groups["in_group"].tolist() == [30, 30, 30, 10]
    assert groups["prompts"].tolist() == [30, 30, 30, 0]
    assert groups.loc["unknown", "outcome"] == "not measured"


@pytest.mark.slow
def test_an_answer_from_a_minority_of_the_prompts_says_so(audit):
    sparse = model("sparse", change=lambda v, text: v if "0 has" in text else [np.nan, 0])
    result = audit([sparse], rows(300, 1))
    assert typed(result).leader.candidate.coverage == 0.1 and "thin_coverage" in codes(result)


def test_a_shifted_candidate_qualifies_with_a_warning_about_its_answers(audit):
    result = audit([model("shifted", change=lambda v, text: v + np.array([9, 0]))], unit="none")
    assert level(result, "prediction").loc["shifted", "outcome"] == "qualifies"
    assert "other_labels" in codes(result)


def test_what_length_alone_explains_is_said(audit):
    def by_length(name, slip):
        return model(name, 0, change=lambda v, text: slip * v + [len(text) / 20 - 5, 0])

    data = [f"{row}" + " word" * row for row in range(40)]
    result = audit([by_length("copy", 0.5)], data, target=by_length("long", 0.1), unit="none")
    assert level(result, "prediction").loc["copy", "floor_surface"] > 0.95
    assert level(result, "prediction").loc["copy", "surface"] == "length"
    assert "not_above_baseline" in codes(result)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*repeat an earlier prompt")
@pytest.mark.parametrize(("count", "copies"), [(1, 1), (2, 1), (3, 1), (12, 1), (12, 4)])
def test_few_prompts_give_no_verdict_and_no_rank(audit, tmp_path, count, copies):
    result = audit([model("a", 0.99), model("b", 0.1)], rows(count) * copies, out=tmp_path / "o")
    table = level(result, "attribution")
    assert set(table["outcome"]) == {"undecided"}
    assert table["rank"].isna().all()
    assert set(table["more_prompts"]) == {30 - count}
    assert codes(result) & {"few_prompts", "tied"} == {"few_prompts"}
    assert not result.verdict["inverted"].any()
    assert "nan" not in result.summary


def test_a_constant_candidate_is_not_measured(audit):
    result = audit([model("flat", change=lambda values, text: np.zeros(2))])
    assert set(result.verdict["outcome"]) == {"not measured"}
    assert result.verdict["reason"].notna().all() and typed(result).leader is None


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
    assert "<th>Ceiling" in (tmp_path / "out" / "report.html").read_text()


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
    assert table.loc[("attribution", "published:qwen2.5-7b-instruct"), "reason"] in run.text
    # There is no text, so the floor cannot claim to know lengths.
    assert not table["surface"].str.contains("length").any()
    # "Is the last sentence" alone gives 0.325.
    line = table.loc["cross-level", "published:qwen2.5-7b-instruct"]
    assert 0.325 <= line["floor_surface"] < line["value"] and line["beyond_floor"] < 0.2
    assert (run.out / "report.html").stat().st_size < 1_000_000
