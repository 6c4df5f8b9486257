"""ablation.method=search, on made-up models whose every effect is known."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_expit
from support.api_servers import as_openai

import jaxfid
from jaxfid import Capabilities, FunctionScorer, JaxfidError
from jaxfid.config.settings import Settings
from jaxfid.config.validation import validated
from jaxfid.data.variants import Group
from jaxfid.runtime import devices
from jaxfid.study.planning import Planner
from jaxfid.study.search import Search, Searcher
from jaxfid.study.workspace import Workspace

LABELS = ["yes", "no"]


def sentence(number):
    return f"Fact number {number} holds."


def text_of(count):
    return " ".join(map(sentence, range(count)))


def searched(value, count=200, budget=40, proposal=None, faint=0.0):
    """`value` takes the segments that are left."""
    everything, search = set(range(count)), Search.start(count, budget, proposal, faint)
    while groups := search.next_round():
        assert not search.drops.keys() & groups
        for group in groups:
            search.drops[group] = np.atleast_1d(value(everything) - value(everything - group))
    assert 1 + len(search.drops) <= budget
    return search


def adding(weights):
    return lambda kept: float(sum(weights[at] for at in weights.keys() & kept))


def alone(search):
    return {min(group): drop[0] for group, drop in search.drops.items() if len(group) == 1}


def three_of_200(seed, signs=(1,)):
    rng = np.random.default_rng(seed)
    sizes = rng.uniform(1, 5, 3) * rng.choice(signs, 3)
    return dict(zip(rng.choice(200, 3, replace=False).tolist(), sizes, strict=True))


def model(value, calls=None, name="made-up"):
    def function(prompt):
        if calls is not None:
            calls.append(prompt.user)
        log_odds = value({at for at in range(200) if sentence(at) in prompt.user})
        return {"yes": log_expit(log_odds), "no": log_expit(-log_odds)}

    return FunctionScorer(name, function, version="1")


def score(scorer, store, count=200, **options):
    options = {"labels": LABELS, "method": "search"} | options
    data = options.pop("data", [{"text": text_of(count)}])
    return jaxfid.score(scorer, data, template="{text}", store=store, **options)


def measured(table):
    known = table.dropna(subset="attribution")
    return dict(zip(known["ordinal"], known["attribution"], strict=True))


def note(result, code):
    (found,) = [note for note in result.notes if note.code == code]
    return found


# One prompt's search


@pytest.mark.parametrize("signs", [(1,), (1, -1)])
def test_the_strongest_of_3_in_200_is_found_in_40_variants(signs):
    for seed in range(200):
        weights = three_of_200(seed, signs)
        assert max(weights, key=lambda at: abs(weights[at])) in alone(searched(adding(weights)))


@pytest.mark.parametrize("budget", [8, 9, 17, 40, 200, 201])
def test_noise_never_takes_it_over_its_budget(budget):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        proposal = rng.normal(size=200) if seed % 2 else None
        search = searched(lambda _, rng=rng: rng.normal(), budget=budget, proposal=proposal)
        assert alone(search) or (budget < 17 and search.unfinished)


def test_a_good_proposer_ends_it_at_once_and_a_bad_one_is_overruled():
    weights = {150: -4.0, 20: 1.0}
    proposal = np.zeros(200)
    proposal[[20, 150]] = 2, -1
    search = searched(adding(weights), proposal=proposal)
    assert (len(search.drops), alone(search)[150]) == (13, -4)
    proposal[150] = 0
    assert alone(searched(adding(weights), proposal=proposal))[150] == -4


def test_a_faint_rest_is_left_alone():
    proposal, diffuse = np.arange(200.0), dict.fromkeys(range(200), 0.01)
    search = searched(adding(diffuse), proposal=proposal, faint=3.0)
    assert (len(search.drops), search.unfinished) == (13, False)
    search = searched(adding(diffuse | {5: 3.5}), proposal=proposal, faint=3.0)
    assert alone(search)[5] == pytest.approx(3.5)


def test_a_prompt_in_which_nothing_matters_takes_one_round():
    search = searched(lambda _: 1.0)
    assert (len(search.drops), search.unfinished, search.copies) == (4, False, [])


def test_a_deletion_that_leaves_no_answer_hides_nothing():
    search = searched(lambda kept: 3.0 * (11 in kept) if 10 in kept else np.nan)
    assert alone(search)[11] == 3
    assert np.isnan(search.drops[Group([10])]).all()


@pytest.mark.parametrize(("count", "proposes"), [(200, False), (200, True), (20, False)])
def test_two_copies_of_a_fact_are_found_wherever_they_stand(count, proposes):
    for seed in range(50):
        pair = sorted(np.random.default_rng(seed).choice(count, 2, replace=False).tolist())
        proposal = np.isin(range(count), pair) * 1.0 if proposes else None
        search = searched(lambda kept, pair=pair: 4.0 * bool(kept & {*pair}), count, 40, proposal)
        assert [tuple(copies) for copies in search.copies] == [(tuple(pair), 0, 4, 0)]


def test_effects_that_add_up_or_need_each_other_are_no_copies():
    assert not searched(adding(dict.fromkeys(range(200), 0.1))).copies
    search = searched(lambda kept: 4.0 * ({30, 170} <= kept))
    assert (search.copies, alone(search)[30], alone(search)[170]) == ([], 4, 4)


def test_an_effect_that_grows_with_each_deletion_is_not_taken_for_copies():
    search = searched(lambda kept: -5 * (1 - len(kept) / 30) ** 2, count=30)
    assert not search.copies
    assert len(search.drops) <= 30 + 3


# Through a run


def test_only_real_deletions_are_attributions_and_a_rerun_pays_nothing(tmp_path):
    weights, calls = three_of_200(0), []
    result = score(model(adding(weights), calls), tmp_path)
    assert len(calls) <= 40
    found = measured(result.segments)
    assert weights.keys() <= found.keys()
    assert found == pytest.approx({at: weights.get(at, 0) for at in found})
    whole = text_of(200) + " "
    for at in range(200):
        deleted = whole.replace(sentence(at) + " ", "").strip()
        assert (at in found) == (deleted in map(str.strip, calls))
    assert f"deleted {len(found)} of 200" in note(result, "searched")

    calls.clear()
    assert score(model(adding(weights), calls), tmp_path).segments.equals(result.segments)
    assert not calls
    score(model(adding(weights)), tmp_path, method="leave_one_out")
    assert score(model(adding(weights)), tmp_path).segments.equals(result.segments)


def test_a_prompt_that_fits_the_budget_gets_leave_one_out(tmp_path):
    scorer = model(adding({3: 2.0, 30: -0.01}))
    everything = score(scorer, tmp_path / "all", 39, method="leave_one_out").segments
    assert score(scorer, tmp_path, 39).segments.equals(everything)


def test_a_fact_that_stands_twice_is_named(tmp_path):
    with pytest.warns(UserWarning, match="stand in for each other"):
        result = score(model(lambda kept: 4.0 * bool(kept & {7, 140})), tmp_path)
    said = note(result, "redundant_segments")
    assert f"“{sentence(7)}” and “{sentence(140)}”" in said
    assert "by 4.00, and alone by 0.00" in said
    assert measured(result.segments)[7] == measured(result.segments)[140] == 0


def test_a_budget_that_is_too_small_is_named(tmp_path):
    with pytest.warns(UserWarning, match="ablation.budget=8 ran out"):
        result = score(model(adding({5: 3.0})), tmp_path, budget=8)
    assert result.segments["attribution"].isna().all()


def test_a_model_that_gives_only_text_is_searched(tmp_path):
    rng = np.random.default_rng(0)

    def reply(prompt):
        return "yes" if rng.random() < expit(3 if sentence(123) in prompt.user else -3) else "no"

    table = score(FunctionScorer("speaker", reply), tmp_path).segments
    assert table["sampled_change"].idxmax() == 123
    assert table["sampled_change"].notna().sum() == table["count_yes"].notna().sum() < 40


def test_each_sentence_of_a_response_gets_its_source(tmp_path):
    def function(prompt):
        first, second = (sentence(at) in prompt.user for at in (17, 180))
        tokens = [("It is so.", -9.0 + 8 * first), (" And so.", -3.0 + 2 * second)]
        return tokens if prompt.completion.endswith("And so.") else tokens[:1]

    data = [
        {"text": text_of(200), "said": "It is so. And so."},
        {"text": text_of(100), "said": "It is so."},
    ]
    scorer = FunctionScorer("writer", function)
    sources = score(scorer, tmp_path, data=data, labels=[], response="said").sources
    best = sources.loc[sources.groupby(["row", "sentence"])["attribution"].idxmax()]
    assert best[["ordinal", "attribution"]].to_numpy().tolist() == [[17, 8], [180, 2], [17, 8]]


def test_among_many_labels_it_follows_the_chosen_one(tmp_path):
    def function(prompt):
        logits = np.array([0, 0, 5.0 * (sentence(60) in prompt.user) + 1])
        return dict(zip("abc", logits - np.logaddexp.reduce(logits), strict=True))

    table = score(FunctionScorer("three", function), tmp_path, labels=[*"abc"]).segments
    assert table["change_c"].idxmax() == 60


def test_no_fidelity_rests_on_searched_segments(tmp_path):
    calls, data = [], [{"text": text_of(200)}]
    first, second = (model(adding({1: 1.0}), calls, name) for name in "ab")
    options = {"template": "{text}", "labels": LABELS, "method": "search", "store": tmp_path}
    with pytest.raises(JaxfidError, match="fidelity on them would mislead"):
        jaxfid.audit([first], data, target=second, **options)
    with pytest.raises(JaxfidError, match="explains one model"):
        jaxfid.compare([first, second], data, **options)
    with pytest.raises(JaxfidError, match="no target, analyses"):
        jaxfid.score(first, data, analyses=["dla"], **options)
    assert not calls


@pytest.mark.parametrize(("readout", "proposes"), [("first_two", True), ("labels", False)])
def test_gradients_propose_only_for_the_value_that_is_searched(tmp_path, readout, proposes):
    class Traced(FunctionScorer):
        capabilities = Capabilities(local=True, tracer=print)

    task = {"template": "{text}", "labels": [*"abc"], "readout": readout}
    given = {"task": task, "ablation": {"method": "search"}, "store": str(tmp_path)}
    workspace = Workspace(validated(Settings, given), models=[Traced("m", print)])
    planner = Planner(workspace.settings, workspace.presets, [{"text": text_of(3)}])
    work = planner.read(workspace.settings.task)
    searcher = Searcher(list(workspace.sources.values()), work.plan, work.readout, False)
    assert (searcher.proposer is not None) == proposes


def test_several_hosts_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "several_hosts", lambda: True)
    with pytest.raises(JaxfidError, match="runs on one host"):
        score(model(adding({})), tmp_path)


# On the command line, with an API and with weights


def task_of(folder, count):
    pd.DataFrame({"text": [text_of(count)]}).to_csv(folder / "rows.csv", index=False)
    task = ["task=custom", f"task.path={folder / 'rows.csv'}", "task.template='{text}'"]
    return [*task, "ablation.method=search"]


def segments_of(outcome):
    return pd.read_parquet(outcome.out / "segments.parquet")


@pytest.mark.parametrize("reading", ["first_token", "sample"])
def test_an_api_is_paid_once_and_no_more_than_the_quote(cli, tmp_path, monkeypatch, reading):
    def respond(call):
        ranked = LABELS if sentence(77) in call.user else LABELS[::-1]
        if reading == "first_token":
            return call.listing(list(zip(ranked, np.log([0.9, 0.1]), strict=True)))
        return call.several([call.text(ranked[0])] * call.choices, 1)

    arguments = [*task_of(tmp_path, 200), "models=[openai:m]"]
    arguments += ["task.labels=['yes','no']", f"api.readout={reading}"]
    with as_openai(monkeypatch) as server:
        server.respond = respond
        quote = re.search(r"Quote: (\d+) calls", cli(*arguments, "command=check").text)
        table = segments_of(cli(*arguments))
        paid = len(server.calls)
        assert paid <= int(quote[1])
        column = "attribution" if reading == "first_token" else "sampled_change"
        assert table[column].idxmax() == 77
        for command in ("run", "compare"):
            assert segments_of(cli(*arguments, f"command={command}")).equals(table)
        assert len(server.calls) == paid


def test_a_local_models_choice_of_tool_is_searched(cli, tmp_path, tiny_models):
    request = {"messages": [{"role": "user", "content": text_of(20)}], "tools": [{"name": "send"}]}
    reply = {"role": "assistant", "tool_calls": [{"name": "send"}]}
    (tmp_path / "log.jsonl").write_text(json.dumps({"request": request, "response": reply}))
    arguments = ["explain", "log.jsonl", f"models=[{tiny_models[0]}]", "ablation.method=search"]
    searched = segments_of(cli(*arguments, "ablation.budget=14"))["effect"].dropna()
    truth = segments_of(cli(*arguments, "ablation.budget=21", "store=other"))["effect"]
    assert 0 < len(searched) < truth.count() == 20
    np.testing.assert_allclose(searched, truth[searched.index], rtol=1e-2)


def test_gradients_propose_for_their_own_model_and_for_an_api(
    cli, tmp_path, monkeypatch, tiny_models
):
    arguments = [*task_of(tmp_path, 20), "task.labels=['yes','no']", "ablation.budget=12"]
    local = f"models=[{tiny_models[0]}]"
    every = ["ablation.method=leave_one_out", "signals=[attention_gradient]", "store=other"]
    truth = segments_of(cli(*arguments, local, *every))
    favourites = set(truth["attention_gradient"].abs().nlargest(8).index)

    found = measured(table := segments_of(cli(*arguments, local)))
    assert found == pytest.approx(dict(truth["attribution"][list(favourites)]), abs=1e-4)
    assert segments_of(cli(*arguments, local, "command=compare")).equals(table)

    with as_openai(monkeypatch) as server:
        both = f"models=[{tiny_models[0]},openai:m]"
        assert "Quote: 12 calls" in cli(*arguments, both, "command=check").text
        table = segments_of(cli(*arguments, both))
    assert (set(table["model"]), measured(table).keys()) == ({"openai:m"}, favourites)
    assert len(server.calls) == 12
