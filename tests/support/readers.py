"""Made-up models of conversations, options and responses, whose attributions are known."""

import re
from dataclasses import dataclass, field

import numpy as np

from jaxfid import Capabilities, Generated, ModelInfo, Score
from jaxfid.config.settings import Settings
from jaxfid.config.validation import validated
from jaxfid.run import Run
from jaxfid.study.workspace import Workspace

WORDS, LETTERS = r"\s*\S+|\s+", r"(?s)."


def text_of(prompt):
    return "\n".join(turn.text for turn in prompt.turns)


def recalls(word, context):
    """A word costs one nat if the prompt has it, and three if not."""
    return -1.0 if word.strip(" .") in re.findall(r"\w+", context) else -3.0


@dataclass
class Reader:
    """`labels` gives a conversation's labels their log-probabilities, NaN for unlisted ones.

    `word` scores a word of a response, whose cost is spread over its `tokens`.
    """

    name: str
    labels: object = None
    word: object = recalls
    tokens: str = WORDS
    write: object = None
    asked: list = field(default_factory=list)

    @property
    def capabilities(self):
        generate = self._generate if self.write else None
        return Capabilities(conversations=True, options=True, responses=True, generate=generate)

    def _generate(self, prompts, max_tokens):
        for prompt in prompts:
            self.asked.append(prompt)
            reply = self.write(prompt)
            yield reply if isinstance(reply, Generated) else Generated(reply)

    def score(self, jobs, readout):
        for job in jobs:
            for edit in job.variants:
                prompt, table = job.prompt.edited(edit), readout.empty_log_probs()
                values = self._by_token(prompt) if readout.by_token else {}
                found = [sum(values["token_log_probs"])] if values else self.labels(prompt)
                table[: len(found), 0] = found
                yield Score(job.prompt, edit, values | {"log_probs": table})

    def _by_token(self, prompt):
        log_probs, ends = [], []
        for word in re.finditer(WORDS, prompt.completion):
            own = [word.start() + token.end() for token in re.finditer(self.tokens, word[0])]
            log_probs += [self.word(word[0], text_of(prompt)) / len(own)] * len(own)
            ends += own
        return {"token_log_probs": np.array(log_probs), "token_ends": np.array(ends, float)}

    def fingerprint(self):
        return self.name

    def describe(self, readout):
        return ModelInfo(self.name, True)

    def prepare(self, jobs, readout): ...

    def close(self): ...


def results_of(store, models, rows, task, out=None, stored_only=False, **settings):
    settings = {"store": str(store), "analyses": [], "bootstrap": {"resamples": 100}} | settings
    workspace = Workspace(validated(Settings, settings | {"task": task}), models=models)
    (result,) = Run(workspace, records=rows).execute(out, stored_only)
    workspace.raise_failures()
    return result


def figure(result, metric, surrogate=None):
    table = result.comparison.headline
    surrogate = surrogate or next(iter(result.study.models))
    return table[(table["metric"] == metric) & (table["surrogate"] == surrogate)].iloc[0]
