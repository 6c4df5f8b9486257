"""System-prompt experiments, against plain computations and a scripted reflector."""

import itertools
import json
import math
import re
import zlib
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support.api_servers import AMBIENT, KEY, ApiServer, error
from support.reference import reference

from jaxfid.config.settings import Settings, SystemPromptSettings, TaskSettings
from jaxfid.config.validation import validated
from jaxfid.core.errors import JaxfidError
from jaxfid.data.plan import jobs_of
from jaxfid.paper.system_prompts.conditions import SystemPrompts, as_yaml, plans_of, read_prompts
from jaxfid.paper.system_prompts.experiment import SystemPromptExperiment, findings_of
from jaxfid.paper.system_prompts.measures import SHUFFLES
from jaxfid.paper.system_prompts.search import Node, diverse_nodes, load_development, optimise
from jaxfid.report.folder import OutputFolder
from jaxfid.run import Run
from jaxfid.scorers.function import FunctionScorer
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.stats.bootstrap import correlation_interval
from jaxfid.study.workspace import Workspace

SEED = "Is the number even?"
EXPERIMENT = "+experiment=system_prompts"


@pytest.fixture(autouse=True)
def dummy_key(monkeypatch):
    for name in AMBIENT:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("GOOGLE_API_KEY", KEY)


@pytest.fixture
def server():
    with ApiServer() as running:
        yield running


def numbers(path, values):
    rows = [{"n": n, "even": "no" if n % 2 else "yes", "reason": f"Halve {n}."} for n in values]
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def workspace_of(folder, models, rows=60, labels=("yes", "no"), **own):
    """Test rows are the numbers below 1000, and development rows those above."""
    task = {"path": numbers(folder / "test.jsonl", range(rows)), "template": "Number {n}"}
    task |= {"system": SEED, "labels": list(labels), "answer": "even"}
    own = {"dev_path": numbers(folder / "dev.jsonl", range(1000, 1048)), "minibatch": 12} | own
    values = {"task": task, "system_prompts": own, "store": str(folder / "store")}
    values |= {"ablation": {"unit": "none"}, "analyses": [], "bootstrap": {"resamples": 200}}
    return Workspace(validated(Settings, values), models=models)


def noise(*keys):
    return np.random.default_rng(zlib.crc32(repr(keys).encode())).normal()


def model_of(name, log_odds):
    def function(prompt):
        value = log_odds(prompt.system, int(prompt.user.split()[1]))
        return {"yes": -np.logaddexp(0, -value), "no": -np.logaddexp(0, value)}

    return FunctionScorer(name, function, version="1")


def measured(workspace, prompts):
    run = Run(workspace)
    workspace.settings.system_prompts.path = "given"
    with mock.patch.object(SystemPromptExperiment, "_given", return_value=prompts):
        experiment = SystemPromptExperiment(workspace)
    run.collect(*run.plan(), experiment=experiment)
    conditions = experiment.conditions
    return conditions, findings_of(conditions)[1]


def write_prompts(path, prompts):
    path.write_bytes(as_yaml(prompts))


def pearson(x, y):
    return stats.pearsonr(x, y, axis=-1).statistic


def assert_plain(tables, log_probs, truth, prompts, resamples):
    """Every result, from `log_probs[system, model]` [rows, labels]; None is the baseline."""
    models, size = list(prompts.best), len(truth)
    odds = {key: value[:, 0] - value[:, 1] for key, value in log_probs.items()}
    choice = {key: value.argmax(1) for key, value in log_probs.items()}
    generator = np.random.default_rng(0)
    draws = np.array([generator.integers(size, size=size) for _ in range(resamples)])
    draws = np.concatenate([np.arange(size)[None], draws])

    def assert_figure(line, columns, figures):
        expected = [figures[0], *np.percentile(figures[1:], [2.5, 97.5])]
        assert list(line[columns]) == pytest.approx(expected, abs=1e-6)
        assert (line["n"], line["coverage"]) == (size, 1)

    pairs = tables["condition_pairs"].set_index(["condition", "surrogate", "target", "metric"])
    means = {}
    for a, b in itertools.combinations(models, 2):
        cases = [("baseline", "baseline", None, None)]
        cases += [
            ("candidates", f"candidate {i + 1}", t, t) for i, t in enumerate(prompts.candidates)
        ]
        cases += [("own best", "own best", prompts.best[a], prompts.best[b])]
        cases += [("shared best", f"best of {m}", t, t) for m, t in prompts.best.items()]
        for kind, name, first, second in cases:
            sides = {"pred": (odds[first, a], odds[second, b])}
            if first:
                sides["attr"] = (odds[first, a] - odds[None, a], odds[second, b] - odds[None, b])
            for metric, (x, y) in sides.items():
                r, line = pearson(x[draws], y[draws]), pairs.loc[name, a, b, metric]
                ends = np.array(correlation_interval(r, size))
                low = 0 if ends.prod() < 0 else min(ends**2)
                expected = [r[0] ** 2, r[0], low, max(ends**2)]
                assert list(line[["value", "r", "lo", "hi"]]) == pytest.approx(expected, abs=1e-6)
                means.setdefault((kind, metric), []).append(r[0] ** 2)
    assert len(pairs) == sum(map(len, means.values()))
    overall = (
        tables["condition_fidelity"].query("group == 'all pairs'").set_index(["set", "metric"])
    )
    expected = {key: np.mean(values) for key, values in means.items()}
    assert overall["value"].to_dict() == pytest.approx(expected, abs=1e-6)
    assert ((overall["lo"] <= overall["value"]) & (overall["value"] <= overall["hi"])).all()

    accuracy, agreement, voice = (
        tables[name].set_index(["donor", "recipient"])
        for name in ("transfer_accuracy", "transfer_agreement", "voice_transplant")
    )
    assert list(voice.index) == list(itertools.permutations(models, 2))
    received, cells = {}, {}
    for donor, recipient in itertools.product(models, models):
        old, new = (None, recipient), (prompts.best[donor], recipient)
        gain = 1.0 * (choice[new] == truth) - (choice[old] == truth)
        for table, values in ((accuracy, gain), (agreement, choice[old] == choice[new])):
            assert_figure(table.loc[donor, recipient], ["value", "lo", "hi"], values[draws].mean(1))
            whose = "its own" if donor == recipient else "another model's"
            measure = "change in accuracy" if table is accuracy else "share of answers kept"
            cells.setdefault((measure, whose), []).append(values[draws].mean(1))
        if donor != recipient:
            generator, shift = np.random.default_rng(0), (odds[new] - odds[old])[draws]
            voices = [odds[None, donor]]
            voices += [generator.permutation(voices[0]) for _ in range(SHUFFLES)]
            r, *controls = (pearson((one - odds[old])[draws], shift) for one in voices)
            line, control = voice.loc[donor, recipient], np.mean(controls, 0)
            assert_figure(line, ["r", "lo", "hi"], r)
            assert_figure(line, ["control", "control_lo", "control_hi"], control)
            assert_figure(line, ["excess", "excess_lo", "excess_hi"], r - control)
            received.setdefault(recipient, []).append(r)
    transfer = tables["transfer_means"].set_index(["measure", "whose_prompt"])
    assert len(transfer) == len(cells) == 4
    for key, own in cells.items():
        assert_figure(transfer.loc[key], ["value", "lo", "hi"], np.mean(own, 0))
    ranking = tables["susceptibility"].query("measure == 'observed'")
    assert list(ranking["recipient"]) == sorted(models, key=lambda m: -np.mean(received[m], 0)[0])
    for _, line in ranking.iterrows():
        assert_figure(line, ["value", "lo", "hi"], np.mean(received[line["recipient"]], 0))


def test_given_prompts_on_anli_with_two_local_models(cli, data_dir, tiny_models, tmp_path):
    first, second = tiny_models
    best = {first: "Say entailment or contradiction.", second: "Doubt it. Entailment or neutral?"}
    prompts = SystemPrompts(["Answer entailment, neutral or contradiction."], best)
    write_prompts(tmp_path / "given.yaml", prompts)
    # The shortest real rows, since these models run on a CPU here.
    lines = sorted((data_dir / "anli_r3.jsonl").read_text().splitlines()[:400], key=len)
    rows = list({row["premise"]: row for row in map(json.loads, lines)}.values())[:8]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = [EXPERIMENT, "task.path=rows.jsonl", "system_prompts.path=given.yaml"]
    arguments += ["bootstrap.resamples=40", f"models=[{first},{second}]"]
    run = cli(*arguments)

    baseline, others = run.table("prompts.parquet"), run.table("conditions.parquet")
    assert len(baseline) == 2 * 8 and baseline["system"].nunique() == 1
    assert len(others) == 3 * 2 * 8
    assert dict(zip(others["condition"], others["system"], strict=True)) == prompts.conditions
    columns = [f"log_prob_{label}" for label in ("entailment", "contradiction", "neutral")]
    log_probs = {(None, name): own[columns].to_numpy() for name, own in baseline.groupby("model")}
    for (system, name), own in others.groupby(["system", "model"]):
        log_probs[system, name] = own[columns].to_numpy()
        change = log_probs[system, name] - log_probs[None, name]
        np.testing.assert_allclose(own["shift"], change[:, 0] - change[:, 1], atol=1e-9)
    tables = {path.stem: pd.read_csv(path) for path in (run.out / "figures").glob("*.csv")}
    truth = np.array([[0, 2, 1].index(row["label"]) for row in rows])
    assert_plain(tables, log_probs, truth, prompts, 40)

    plain = reference(first)
    labels = [name.removeprefix("log_prob_") for name in columns]
    expected = plain.whole_log_probs(plain.text(best[second], baseline["user"][0]), labels)
    np.testing.assert_allclose(log_probs[best[second], first][0], expected, atol=1e-3)
    for name in tables:
        assert f"figures/{name}.csv" in (run.out / "report.html").read_text()
        assert all((run.out / f"figures/{name}.{end}").exists() for end in ("png", "pdf"))


def test_results_for_three_models_match_plain_computations(tmp_path):
    def log_odds(name):
        return lambda system, n: (
            noise(n) + noise(name, n) + noise(system, n) + noise(name, system, n)
        )

    models = [model_of(name, log_odds(name)) for name in "abc"]
    prompts = SystemPrompts(["one", "two"], {name: f"for {name}" for name in "abc"})
    _, tables = measured(workspace_of(tmp_path, models), prompts)
    log_probs = {
        (system, name): np.array([[log_odds(name)(system or SEED, n), 0] for n in range(60)])
        for system in (None, *prompts.conditions.values())
        for name in "abc"
    }
    assert_plain(tables, log_probs, np.arange(60) % 2, prompts, 200)


def test_the_mean_of_many_unrelated_shifts_has_an_interval_from_zero(tmp_path):
    models = [model_of(m, lambda s, n, m=m: noise(m, s, n) * (s != SEED)) for m in "abcde"]
    _, tables = measured(workspace_of(tmp_path, models), SystemPrompts(list("123456"), {}))
    (line,) = (
        tables["condition_fidelity"].query("group == 'all pairs' and metric == 'attr'").itertuples()
    )
    assert line.figures == 60 and line.lo == 0 < line.value < line.hi


def test_the_control_tells_shrinking_from_following(tmp_path):
    def recipient(system, n):
        own = noise("recipient", n)
        return {"shrink": own / 2, "follow": (own + noise("leader", n)) / 2}.get(system, own)

    donors = [model_of(d, lambda _, n, d=d: noise(d, n)) for d in ("stranger", "leader")]
    workspace = workspace_of(tmp_path, [*donors, model_of("recipient", recipient)], rows=300)
    _, tables = measured(workspace, SystemPrompts([], {"stranger": "shrink", "leader": "follow"}))
    voice = tables["voice_transplant"].set_index(["donor", "recipient"])
    shrunk, led = voice.loc["stranger", "recipient"], voice.loc["leader", "recipient"]
    assert shrunk["r"] > 0.6 and shrunk["excess_lo"] < 0 < shrunk["excess_hi"]
    assert led["r"] == pytest.approx(1) and led["excess_lo"] > 0.4
    unmoved = voice.loc["leader", "stranger"]
    assert np.isnan(unmoved["r"]) and "constant" in unmoved["note"]


@pytest.mark.slow
def test_a_baseline_that_stays_best_gives_nulls_with_a_reason(tmp_path):
    models = [model_of(name, lambda _, n, name=name: noise(name, n)) for name in "ab"]
    write_prompts(tmp_path / "given.yaml", SystemPrompts([], {"a": SEED, "b": SEED}))
    workspace = workspace_of(tmp_path, models, enabled=True, path=str(tmp_path / "given.yaml"))
    Run(workspace).execute(OutputFolder(tmp_path))
    voice = pd.read_csv(tmp_path / "figures/voice_transplant.csv")
    assert len(voice) == 2 and voice["r"].isna().all()
    assert "Not available: a signal is constant" in (tmp_path / "report.html").read_text()


def test_three_labels_are_compared_as_vectors(tmp_path):
    labels = ("yes", "no", "maybe")
    models = [
        FunctionScorer(name, lambda p, name=name: {k: noise(name, p, k) - 5 for k in labels})
        for name in "ab"
    ]
    workspace = workspace_of(tmp_path, models, labels=labels)
    conditions, tables = measured(workspace, SystemPrompts([], {"a": "one", "b": "two"}))
    before, after = conditions.baseline.models, conditions.studies["best of a"].models
    own = before["b"].prediction()
    sides = [before["a"].prediction() - own, after["b"].prediction() - own]
    odds = [side[:, [0, 0, 1]] - side[:, [1, 2, 2]] for side in sides]
    expected = pearson(*((one - one.mean(0)).ravel() for one in odds))
    assert tables["voice_transplant"]["r"][0] == pytest.approx(expected)
    assert set(tables["condition_pairs"]["statistic"]) == {"rv"}


@pytest.mark.slow
def test_api_models_with_gaps_are_quoted_scored_and_compared(cli, server, tmp_path):
    def respond(call):
        n, model = int(call.user.split()[1]), call.body["model"]
        if (n, call.system) == (19, "long"):
            return call.too_long()
        share = 1 / (1 + math.exp(noise(model, call.system, n)))
        second = "The" if (model, call.system) == ("b", "for a") and n < 4 else "no"
        listing = [("yes", math.log(share)), (second, math.log(1 - share))]
        return call.listing(sorted(listing, key=lambda entry: -entry[1]))

    server.respond = respond
    write_prompts(tmp_path / "given.yaml", SystemPrompts(["long"], {"a": "for a", "b": "for b"}))
    arguments = [EXPERIMENT, "task=custom", f"task.path={numbers(tmp_path / 't.jsonl', range(20))}"]
    arguments += ["task.template=Number {n}", "task.labels=[yes,no]", "models=[openai:a,openai:b]"]
    arguments += [f"api.base_url={server.url}/v1", "api.top_k=2", "analyses=[]"]
    arguments += ["system_prompts.path=given.yaml"]
    assert "Quote: 80 calls" in cli(*arguments, "command=check").text
    run = cli(*arguments)
    assert len(server.calls) == 80 + 79
    (skipped,) = run.json()["skipped"]
    assert skipped["row"] == 19 and "under candidate 1" in skipped["reason"]
    assert 19 not in {*run.table("prompts.parquet")["row"], *run.table("conditions.parquet")["row"]}
    voice = run.table("figures/voice_transplant.csv")
    assert list(voice["n"]) == [15, 19] and voice["bounded_n"][0] == 19
    assert (
        "task.answer" in run.json()["tasks"]["custom"]["unavailable_analyses"]["transfer_accuracy"]
    )

    again = cli(*arguments, "command=compare")
    pd.testing.assert_frame_equal(again.table("figures/voice_transplant.csv"), voice)
    assert "does not optimise" in cli(*arguments[:-1], "command=compare", fails=True).text
    assert len(server.calls) == 80 + 79


def test_each_system_prompt_is_computed_once_a_model(tmp_path, tiny_models, monkeypatch):
    engines, load = set(), LocalScorer.engine

    def noted(scorer, *arithmetic):
        engines.add(engine := load(scorer, *arithmetic))
        return engine

    monkeypatch.setattr(LocalScorer, "engine", noted)
    texts = [f"{word} " * 60 for word in ("First", "Second", "Third")]
    prompts = SystemPrompts(texts, {tiny_models[0]: texts[0]})
    workspace = workspace_of(tmp_path, tiny_models[:1], rows=100)
    workspace.settings.task.label_rule = "one_token"  # No reply's tokens are then computed.
    run = Run(workspace)
    (work,) = run.plan()
    run.collector.score(jobs_of(plans_of(work.plan, prompts).values()), work.readout)

    plain, needed, whole = reference(tiny_models[0]), 0, 0
    for system in (SEED, *texts):
        head = len(plain.ids(plain.text(system, "\0").split("\0")[0]))
        lengths = [len(plain.ids(plain.text(system, f"Number {n}"))) for n in range(100)]
        needed += head + sum(length - head for length in lengths)
        whole += sum(lengths)
    (engine,) = engines
    assert engine.work.tokens <= needed < whole / 4


def learner(name="learner", seen=None):
    """Right on a number only if the prompt holds the rule for its remainder by 3."""

    def log_odds(system, n):
        if seen is not None:
            seen.append((system, n))
        return (-1) ** (n + (f"rule {n % 3}" not in system)) * (1 + n % 5)

    return model_of(name, log_odds)


def teaching(call):
    """Adds one missing rule to the prompt, except in its second reply."""
    current = call.user.split("```")[1].strip()
    missing = next(k for k in range(3) if f"rule {k}" not in current)
    return call.text(
        "```\nGuess.\n```" if call.number == 1 else f"```\n{current} rule {missing}\n```"
    )


def reflector(server, provider="openai"):
    url = f"{server.url}/v1" if provider == "openai" else server.url
    return {"id": f"{provider}:teacher", "api": {"base_url": url, "retries": 0}}


def optimised(folder, server, models, provider="openai", **own):
    workspace = workspace_of(folder, models, reflector=reflector(server, provider), **own)
    return optimise(workspace, workspace.tasks()[0])


@pytest.mark.parametrize("provider", ["openai", "gemini"])
def test_a_known_better_prompt_is_found_and_the_tree_is_read(tmp_path, server, provider):
    server.respond, seen = teaching, []
    prompts, tree = optimised(tmp_path, server, [learner(seen=seen)], provider, steps=6)
    chain = [SEED, f"{SEED} rule 0", f"{SEED} rule 0 rule 1", f"{SEED} rule 0 rule 1 rule 2"]
    assert prompts.best == {"learner": chain[3]}
    assert list(tree["text"]) == [*chain, "Guess."]
    assert list(tree["parent"][1:]) == [0, 1, 2, 1]
    assert list(tree["accepted"]) == [True] * 4 + [False]
    held = np.array([n for _, n in seen[:24]])
    assert list(tree["accuracy"][:4]) == pytest.approx([np.mean(held % 3 < k) for k in range(4)])
    assert prompts.candidates == [chain[3], chain[1], chain[2], "Guess."]
    notes = {note.code: note for note in prompts.notes}
    assert "4 of the 10" in notes["few_candidates"] and "1 of the 4" in notes["rejected_candidates"]
    assert "2 steps" in notes["nothing_to_reflect_on"]

    assert min(n for _, n in seen) >= 1000 and len(set(seen)) == len(seen)
    for call in server.calls:
        shown = re.findall(r"Number (\d+)", call.user)
        assert len(shown) == 12 and re.findall(r"Halve (\d+)", call.user) == shown
        assert not set(map(int, shown)) & set(held)


def test_a_run_stopped_by_the_cap_resumes_without_repeating_work(tmp_path, server):
    server.respond, seen = teaching, []
    workspace = workspace_of(tmp_path, [learner(seen=seen)], reflector=reflector(server))
    workspace.settings.budget.max_calls = 2
    with pytest.raises(JaxfidError, match=r"reflector failed.*budget\.max_calls"):
        optimise(workspace, workspace.tasks()[0])
    _, resumed = optimised(tmp_path, server, [learner(seen=seen)])
    assert len(server.calls) == 4 and len(set(seen)) == len(seen)

    (tmp_path / "fresh").mkdir()
    server.calls.clear()
    pd.testing.assert_frame_equal(resumed, optimised(tmp_path / "fresh", server, [learner()])[1])


@pytest.mark.parametrize(
    ("respond", "message", "calls"),
    [
        (lambda call: error(500, "Down."), "Down", 1),
        (lambda call: teaching(call) if call.number < 2 else error(401, "No."), "401", 3),
        (lambda call: call.text("```\nHalf a", cut_off=True), "reflector_max_tokens", 1),
        (lambda call: call.text("I cannot help with that."), "I cannot help", 3),
        (lambda call: call.text(f"```\n{SEED}\n```"), "none of its 3 replies", 3),
    ],
)
def test_a_failing_reflector_is_an_error(tmp_path, server, respond, message, calls):
    server.respond = respond
    with pytest.raises(JaxfidError, match=f"reflector failed.*{message}"):
        optimised(tmp_path, server, [learner()], steps=3)
    assert len(server.calls) == calls


def test_gepa_runs_on_a_local_model_and_writes_given_prompts(cli, server, data_dir, tiny_models):
    model = tiny_models[0]
    server.respond = lambda call: call.text(f"Try:\n```\nRule {call.number}: ${{x}}\nyes\n```")
    own = f"reflector={{id:'openai:teacher',api:{{base_url:'{server.url}/v1'}}}}"
    own += " steps=2 minibatch=2 dev_limit=6 validation=2 seed=1"
    arguments = [EXPERIMENT, f"models=[{model}]", "task.limit=2", "analyses=[]"]
    arguments += [f"system_prompts.{setting}" for setting in own.split()]
    assert "baseline ONLY" in cli(*arguments, "command=check").text and not server.calls
    run = cli(*arguments)
    written = yaml.safe_load((run.out / "system_prompts.yaml").read_text())
    assert sorted(written["candidates"]) == [f"Rule {k}: ${{x}}\nyes" for k in range(2)]
    tree = run.table("optimisation.csv")
    assert written["best"] == {model: tree["text"][tree["accuracy"].idxmax()]}
    assert run.json()["api_spend"]["models"]["openai:teacher"]["calls"] == 2
    assert set(run.table("conditions.parquet")["system"]) >= set(written["candidates"])
    reasons = pd.read_json(data_dir / "anli_r3_dev.jsonl", lines=True)["reason"].str.strip()
    assert sum(f". {reason}\n" in server.calls[0].user for reason in set(reasons)) == 2


def test_no_test_row_is_a_development_row(tmp_path):
    task = workspace_of(tmp_path, [learner()]).settings.task
    task.limit = 5
    mixed = numbers(tmp_path / "mixed.jsonl", [*range(50, 70), 69])
    found = load_development(task, SystemPromptSettings(dev_path=mixed, minibatch=2))
    users = [example.user for example in found.training + found.validation]
    assert sorted(users) == [f"Number {n}" for n in range(60, 70)]
    tested, repeated, _ = found.notes
    assert tested.code == repeated.code == "development_rows_left_out"
    assert "0, 1" in tested and repeated.endswith(": 20.")
    for own, message in [
        ({"dev_path": task.path}, "also in the test split"),
        ({}, "no development split"),
        ({"dev_path": mixed, "feedback": "why"}, "feedback"),
    ]:
        with pytest.raises(JaxfidError, match=message):
            load_development(task, SystemPromptSettings(**own))


def test_development_rows_come_from_the_hubs_matching_split(monkeypatch):
    import datasets

    def load_dataset(name, subset, split):
        return [{"text": f"{split} {n}", "label": "a", "reason": ""} for n in range(40)]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    task = TaskSettings("own", dataset="x/y", split="test_r2", template="{text}", system=SEED)
    task.labels, task.answer = ["a", "b"], "label"
    assert load_development(task, SystemPromptSettings()).training[0].user.startswith("dev_r2 ")


@given(st.lists(st.integers(0, 8), min_size=1, max_size=8), st.integers(1, 4))
def test_candidates_cover_as_much_of_the_tree_as_any_choice(links, count):
    parents = [None, *(link % (index + 1) for index, link in enumerate(links))]
    nodes = [Node(str(index), parent, 0.5) for index, parent in enumerate(parents)]

    def edges(chosen):
        return set(chosen) | edges({parents[i] for i in chosen} - {0}) if chosen else set()

    choices = itertools.combinations(range(1, len(nodes)), min(count, len(links)))
    chosen = diverse_nodes(nodes, count)
    assert len(set(chosen)) == min(count, len(links))
    assert len(edges(chosen)) == max(len(edges(choice)) for choice in choices)


def test_prompts_stay_text(tmp_path):
    path, models = tmp_path / "given.yaml", {"owner/a": "owner/a", "owner/b": "owner/b"}
    path.write_text("candidates: [yes, 007, null, '${x}']\nbest: {a: 1.50}")
    found = read_prompts(path, models)
    assert (found.candidates, found.best) == (["yes", "007", "null", "${x}"], {"owner/a": "1.50"})
    assert found.notes[0].code == "no_best_prompt"
    assert "owner/b" in found.notes[0]
    texts = ["no", " a\n b \n\n", "a\r\nb\x85c\u2028d\te", "# é: {x}", "a\n---\nb"]
    write_prompts(path, SystemPrompts(texts, {}))
    assert read_prompts(path, models).candidates == texts
    assert yaml.safe_load(path.read_bytes())["candidates"] == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("candidate: [a]", "Did you mean 'candidates'"),
        ("candidates: a", "must hold one or more prompts"),
        ("candidates: []", "must hold one or more prompts"),
        ("candidates:\n- Rule: be brief", "candidate 1 is empty or is not text"),
        ("best: {smal: a}", "Did you mean 'small'"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, content, message):
    (tmp_path / "given.yaml").write_text(content)
    with pytest.raises(JaxfidError, match=message):
        read_prompts(tmp_path / "given.yaml", {"small": "small"})
