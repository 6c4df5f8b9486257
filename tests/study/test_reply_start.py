"""`task.reply_field` gives a local model the start of its JSON reply."""

import numpy as np
import pytest
from support.made_up import rows
from support.readers import Reader, results_of

from jaxfid import Capabilities
from jaxfid.core import Prompt, Readout
from jaxfid.study.sources import started

TASK = {"template": "{text}", "labels": ["yes", "no"]}


@pytest.mark.parametrize(
    ("labels", "field", "prefill", "given"),
    [
        (("a b", "a c"), "queue", "", '{"queue": "'),
        (("1", "2.5"), "result.score", "", '{"result": {"score":'),
        (("true", "false"), "ok", "```json\n", '```json\n{"ok":'),
        (("1", "2"), "score", '{"score": "', '{"score": "'),
    ],
)
def test_the_start_leads_up_to_the_label(labels, field, prefill, given):
    prompt = Prompt(None, "?").with_prefill(prefill)
    assert started(prompt, Readout(labels, reply_field=field)).prefill == given


def test_a_local_model_scores_as_with_that_prefill(tiny_models, tmp_path):
    field, prefill = (
        results_of(tmp_path, [str(tiny_models[0])], rows(2), TASK | own).study
        for own in ({"reply_field": "ok"}, {"prefill": '{"ok": "'})
    )
    (one,), (other,) = field.models.values(), prefill.models.values()
    assert np.abs(one.attribution).max() > 1e-3
    np.testing.assert_allclose(one.attribution, other.attribution, atol=1e-5)
    np.testing.assert_allclose(one.log_odds, other.log_odds, atol=1e-5)


def test_only_a_local_model_gets_it_and_deleting_the_reasoning_leaves_it(tmp_path):
    class Local(Reader):
        capabilities = Capabilities(conversations=True, local=True)

    seen = {"local": set(), "other": set()}
    models = [
        kind(name, lambda prompt, name=name: seen[name].add(prompt.prefill) or [-1, -1])
        for kind, name in ((Local, "local"), (Reader, "other"))
    ]
    task = TASK | {"reply_field": "ok", "reasoning": "kind"}
    results_of(tmp_path, models, rows(1), task, ablation={"unit": "turn", "scope": "assistant"})
    assert len(seen["local"]) == 2 and all(one.endswith('{"ok": "') for one in seen["local"])
    assert not any("{" in one for one in seen["other"])
