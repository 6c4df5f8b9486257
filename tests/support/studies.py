"""Studies for the tests: through a run, or of random scores."""

import numpy as np
import pandas as pd

from jaxfid.config.presets import Presets
from jaxfid.config.settings import AblationSettings, BootstrapSettings, Settings
from jaxfid.config.validation import validated
from jaxfid.core import SPELLINGS, ModelInfo, Prompt
from jaxfid.run import Run
from jaxfid.signals import catalogue, chosen, compared_metrics
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores
from jaxfid.study.study import Study
from jaxfid.study.workspace import Workspace

SIGNAL, METRIC = catalogue(), compared_metrics(chosen(Settings()))


def study_of(task, **values):
    """`values` are the other settings."""
    settings = validated(Settings, values)
    settings.task = task
    run = Run(Workspace(settings))
    return run.collect(*run.plan()).study


def invented(task="boolq", models=3, prompts=40, each=3):
    """Random scores with every signal. The last of three or more models is behind an API."""
    random, settings = np.random.default_rng(0), Presets().task(task)
    owner, labels = np.repeat(np.arange(prompts), each), max(len(settings.labels), 1)
    common = random.normal(size=(prompts + len(owner), 64))

    def scores(number):
        layers, is_api = 2 + number, number == models - 1 > 1

        def signal(width):
            return common[:, np.arange(width) % 64] + random.normal(size=(len(common), width))

        log_probs = np.full((len(common), labels, SPELLINGS), np.nan)
        log_probs[..., :2] = signal(2 * labels).reshape(-1, labels, 2) - 6
        values = {"log_probs": log_probs.reshape(len(common), -1)}
        if is_api:
            log_probs[4::5, -1] = np.nan
            values["repeat_log_probs"] = values["log_probs"] + signal(labels * SPELLINGS) / 3
            values["floor"] = np.full((len(common), 1), -12.0)
        else:
            widths = {"residual": 6 + number, "random_lens": 5 * (layers + 1), "lens": layers + 1}
            widths |= dict.fromkeys(("dla_attention", "dla_mlp"), layers)
            widths |= dict.fromkeys(("projection", "direct", "indirect", "alignment"), 1)
            sizes = dict.fromkeys(("delta_norm", "direction_norm", "attention_mean"), 1)
            sizes |= dict.fromkeys(("layer_delta_norm", "lens_kl"), layers + 1)
            values |= {name: signal(width) for name, width in widths.items()}
            values |= {name: np.abs(signal(width)) for name, width in sizes.items()}
            values["patching"] = values["lens"]
            values["attention_max"] = values["attention_mean"] + np.abs(values["direct"])
        details = {"kind": "api" if is_api else "local", "series": "run", "step": 100 * number}
        info = ModelInfo("ab"[is_api], not is_api, 1e8 * (1 + number), number > 0, (), details)
        tokens = random.permutation(20)
        unembedding = {"tokens": tokens.astype(str), "rows": random.normal(size=(20, 6 + number))}
        parts = ({k: v[at] for k, v in values.items()} for at in np.s_[:prompts, prompts:])
        return ModelScores(info, *parts, owner, unembedding)

    answers = dict(enumerate(random.choice(settings.labels or ["word"], prompts).tolist()))
    lines = {"row": owner, "role": "user", "ordinal": np.tile(np.arange(each), prompts)}
    lines |= {"count": each, "start": 0, "end": random.integers(1, 99, len(owner)), "text": "."}
    named = {f"model-{number}-of-a-long-name": scores(number) for number in range(models)}
    study = Study(
        task=settings,
        ablation=AblationSettings(),
        bootstrap=BootstrapSettings(50),
        answers=answers,
        conversations={row: Prompt("", f"text {row}") for row in answers},
        segments=pd.DataFrame(lines).assign(turn=1, field=None),
        models=named,
    )
    return Comparison(study)
