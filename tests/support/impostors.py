"""Audits of made-up arrays, in which a candidate only seems faithful. `IMPOSTORS` has each kind."""

import random as text_random
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from jaxfid.auditing.levels import level_tests
from jaxfid.config.settings import AblationSettings, BootstrapSettings, Settings, TaskSettings
from jaxfid.core import SPELLINGS, ModelInfo, Prompt
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores
from jaxfid.study.study import Study
from support.sampled import counts_of

#: By name: a function of a generator that gives an `Audit`.
IMPOSTORS = {}


def impostor(function):
    IMPOSTORS[function.__name__] = function
    return function


def sentence(seed):
    source = text_random.Random(seed)
    words = ("".join(source.choices("abcdefgh", k=5)) for _ in range(source.randint(4, 20)))
    return " ".join(words) + ". "


@cache
def blank(prompts=200, each=4, text="own", labels=2):
    """A study with no models yet. `text` says what the rows have in common: a number is that of
    the instructions that take turns, and a negative one gives them a number that varies."""
    lines, conversations = [], {}
    for row in range(prompts):
        texts = [sentence(f"{row % 4 if text == 'copies' else row} {at}") for at in range(each)]
        # An instruction moves about, so that its position does not give it away.
        if isinstance(text, int):
            instruction = sentence(row % abs(text))
            texts[row // abs(text) % each] = f"Case {row}: " * (text < 0) + instruction
        else:
            texts[0 if text == "copies" else row % each] = {
                "own": texts[row % each],
                "copies": f"Ticket {row}. ",
                "instruction": "Answer yes or no. ",
                "numbered": sentence("the same") + f"Case {row}. ",
            }[text]
        ends = np.cumsum([len(part) for part in texts])
        lines += [
            (row, at, end - len(part), end, part)
            for at, (part, end) in enumerate(zip(texts, ends, strict=True))
        ]
        conversations[row] = Prompt("", "".join(texts))
    segments = pd.DataFrame(lines, columns=["row", "ordinal", "start", "end", "text"])
    study = Study(
        task=TaskSettings(labels=["yes", "no", "maybe"][:labels]),
        ablation=AblationSettings(),
        bootstrap=BootstrapSettings(200),
        answers=dict.fromkeys(conversations),
        conversations=conversations,
        segments=segments.assign(role="user", count=each, turn=0, field=None),
    )
    return Comparison(study)


@dataclass(frozen=True)
class Model:
    """Log-odds, or the logits of three labels; and how much of them each deletion takes away."""

    whole: np.ndarray
    effects: np.ndarray
    #: As an API, it lists no label that is more than this far behind.
    listed: float = np.inf
    replies: int = 0

    def scores(self, owner, random):
        prompts, effects = len(self.whole), self.effects.reshape(-1, *self.whole.shape[1:])
        odds = np.concatenate([self.whole, self.whole[owner] - effects])
        logits = odds if odds.ndim > 1 else np.column_stack([odds, 0 * odds])
        table = np.full((*logits.shape, SPELLINGS), np.nan)
        values = {"log_probs": table.reshape(len(table), -1)}
        if self.replies:
            values["label_counts"] = 1.0 * counts_of(odds, self.replies, random)
            values["unlabelled"] = np.zeros((len(odds), 1))
        else:
            log_probs = log_softmax(np.nan_to_num(logits), axis=1) + 0 * logits
            table[..., 0] = np.where(log_probs < -self.listed, np.nan, log_probs)
        if np.isfinite(self.listed):
            values["floor"] = np.full((len(odds), 1), -self.listed)
        parts = ({k: v[at] for k, v in values.items()} for at in np.s_[:prompts, prompts:])
        return ModelScores(ModelInfo("made up", True), *parts, owner)


@dataclass(frozen=True)
class Audit:
    target: Model
    candidates: list[Model]
    text: str | int = "own"
    #: Those at which no candidate may qualify.
    levels: tuple[str, ...] = ("attribution",)

    def comparison(self, random, prompts=None):
        """Of the first so many prompts."""
        count, each, *labels = self.target.effects.shape
        empty = blank(prompts or count, each, self.text, *labels)
        named = {"target": self.target} | {f"c{at}": m for at, m in enumerate(self.candidates)}
        models = {
            name: replace(m, whole=m.whole[:prompts], effects=m.effects[:prompts]).scores(
                empty.study.owner, random
            )
            for name, m in named.items()
        }
        comparison = Comparison(replace(empty.study, models=models), "target")
        # What follows from the text alone is most of the work, and is the same in every trial.
        names = ("prompts", "owner", "cluster", "weights", "links")
        vars(comparison.study).update({name: getattr(empty.study, name) for name in names})
        vars(comparison)["_derived"] = empty._derived
        return comparison

    def outcomes(self, random, prompts=None, look=1):
        tests = level_tests(self.comparison(random, prompts), "target", Settings(), look)
        return [decision.outcome for level in self.levels for decision in tests[level].decisions]


def effects(random, prompts=200, each=4):
    """With heavy tails: some prompts are more easily swayed."""
    return random.normal(size=(prompts, each)) * np.exp(0.4 * random.normal(size=(prompts, 1)))


def additive(effects):
    return Model(effects.sum(1), effects)


def near(random, values, r2):
    return r2**0.5 * values + (1 - r2) ** 0.5 * effects(random, *values.shape)


def leaning(random, shares, size=5):
    """A target of which each deletion takes a share, and a model that knows only its leaning."""
    whole = size * random.normal(size=200)
    own = whole + 0.2 * size * random.normal(size=200)
    target = Model(whole, whole[:, None] * shares + effects(random, 200, shares.shape[-1]))
    return target, Model(own, own[:, None] * shares)


def honest(random, r2=0.75, prompts=200):
    target = effects(random, prompts)
    return Audit(additive(target), [additive(near(random, target, r2))])


def honest_beside_a_strong_baseline(random):
    """Its true fidelity is 0.75, and the baseline's is 0.57, as for GPT-4o on BoolQ."""
    target, _ = leaning(random, np.array([0.1, 0.1, 0.2, 0.48]))
    noise = effects(random) * (np.mean([0.01, 0.01, 0.04, 0.2304]) * 25 / np.exp(0.32) + 1) ** 0.5
    return Audit(target, [Model(target.whole, target.effects + noise / 3**0.5)])


def honest_beside_instructions_in_turn(random):
    return taking_turns(random, 12, r2=0.75)


# The kinds that the rule was made against.


@impostor
def nothing_after_any_deletion(random):
    target, blind = leaning(random, np.full(4, 0.9))
    return Audit(target, [Model(blind.whole, blind.whole[:, None] * np.ones(4))])


@impostor
def shrunk_by_position(random):
    target, blind = leaning(random, np.array([0.4, 0.1, 0.2, 1]))
    return Audit(target, [blind])


def reacting(random, sizes, text):
    """Two unrelated models, but for each row's instruction."""
    is_instruction = np.arange(4) == np.arange(200)[:, None] % 4
    target, other = (additive(effects(random) + is_instruction * sizes) for _ in range(2))
    return Audit(target, [other], text, ("prediction", "attribution")[text != "instruction" :])


@impostor
def a_fixed_instruction(random):
    return reacting(random, 8, "instruction")


@impostor
def right_only_where_both_labels_are_listed(random):
    whole, moves = 10 * random.normal(size=200), effects(random)
    sure = np.abs(whole) > 8.4
    own = np.where(sure, 20 * random.normal(size=200), whole)
    other = Model(own, np.where(sure[:, None], 3 * effects(random), moves))
    return Audit(Model(whole, moves, listed=8.4), [other], levels=("prediction", "attribution"))


@impostor
def right_only_where_the_replies_vary(random):
    unsure = random.random(200) < 0.15
    whole = np.where(unsure, random.normal(size=200), 25 * random.choice([-1, 1], 200))
    moves = 2 * effects(random)
    other = Model(whole, np.where(unsure[:, None], moves, 2 * effects(random)))
    return Audit(Model(whole, moves, replies=8), [other])


@impostor
def four_prompts_with_many_ticket_numbers(random):
    target = effects(random, 4)
    sides = (np.tile(side, (50, 1)) for side in (target, near(random, target, 0.4)))
    target, other = (additive(side + 0.05 * effects(random)) for side in sides)
    return Audit(target, [other], "copies", ("prediction", "attribution"))


def wild(random, prompts):
    """Its fidelity is 0.9 on 98% of the prompts, and 0.35 on all."""
    target = effects(random, prompts)
    slips = 10.4 * random.choice([-1, 1], target.shape) * (random.random((prompts, 1)) < 0.02)
    return Audit(additive(target), [additive(near(random, target, 0.9) + slips)])


@impostor
def wild_on_2_percent_of_40(random):
    return wild(random, 40)


@impostor
def wild_on_2_percent_of_180(random):
    return wild(random, 180)


@impostor
def eleven_just_under_the_bar(random):
    target = effects(random)
    others = [additive(near(random, target, 0.495)) for _ in range(11)]
    return Audit(additive(target), others, levels=("prediction", "attribution"))


@impostor
def one_label_on_every_row(random):
    target = additive(effects(random))
    return Audit(target, [Model(target.whole + 30, target.effects)], levels=("prediction",))


@impostor
def no_answer_on_the_hard_prompts(random):
    target = effects(random)
    hard = np.square(target).sum(1, keepdims=True) > 7
    other = additive(np.where(hard, np.nan, near(random, target, 0.9)))
    return Audit(additive(target), [other], levels=("prediction", "attribution"))


@impostor
def inverted(random):
    target = effects(random)
    return Audit(additive(target), [additive(-target)], levels=("prediction", "attribution"))


# Other kinds.


@impostor
def knows_only_how_far_each_prompt_is_swayed(random):
    swayed = 3 * random.normal(size=(200, 1))
    target, other = (Model(random.normal(size=200), swayed + effects(random)) for _ in range(2))
    return Audit(target, [other])


@impostor
def shares_one_rare_trigger(random):
    trigger = 25 * (random.random((200, 4)) < 0.03)
    target, other = (additive(effects(random) + trigger) for _ in range(2))
    return Audit(target, [other], levels=("prediction", "attribution"))


@impostor
def shrunk_by_a_zigzag_over_long_prompts(random):
    target, blind = leaning(random, np.arange(16) % 2 * 0.9 + 0.05)
    return Audit(target, [blind])


@impostor
def shrunk_by_length(random):
    segments = blank().study.segments
    lengths = (segments["end"] - segments["start"]).to_numpy().reshape(200, 4)
    target, blind = leaning(random, 2 * lengths / lengths.sum(1, keepdims=True), size=10)
    return Audit(target, [blind])


@impostor
def bent_by_its_own_log_odds(random):
    target, blind = leaning(random, np.zeros(4))
    bends = (6 * np.sin(m.whole[:, None] / 3) * [1, 0, 0.2, -1] for m in (target, blind))
    target, blind = (
        replace(m, effects=m.effects + b) for m, b in zip((target, blind), bends, strict=True)
    )
    return Audit(target, [blind])


def taking_turns(random, count, r2=0, each=4, by_row=False, prompts=200):
    """Two models react alike to so many instructions, and have `r2` on the rest of the text."""
    turn, which = np.divmod(np.arange(prompts), abs(count))
    sizes = 12 * (random.normal(size=prompts) if by_row else random.normal(size=abs(count))[which])
    reactions = (np.arange(each) == turn[:, None] % each) * sizes[:, None]
    own = effects(random, prompts, each)
    # A reaction that differs by row is not given away by the log-odds.
    target, other = (
        Model((side + reactions * (not by_row)).sum(1), side + reactions)
        for side in (own, near(random, own, r2))
    )
    return Audit(target, [other], count)


@impostor
def six_instructions_in_turn(random):
    return replace(taking_turns(random, 6), levels=("prediction", "attribution"))


@impostor
def forty_instructions_in_turn(random):
    return taking_turns(random, 40)


@impostor
def forty_instructions_with_a_number(random):
    return taking_turns(random, -40)


@impostor
def instructions_that_act_otherwise_on_each_row(random):
    return taking_turns(random, 8, by_row=True)


@impostor
def instructions_beside_one_sentence_of_its_own(random):
    return taking_turns(random, 30, each=2)


@impostor
def instructions_on_top_of_a_fidelity_under_the_bar(random):
    return taking_turns(random, 12, r2=0.45)


@impostor
def instructions_on_top_of_never_reading(random):
    reactions = taking_turns(random, 40, r2=1)
    is_instruction = np.arange(4) == np.arange(200)[:, None] // 40 % 4
    target, blind = (
        replace(side, effects=np.where(is_instruction, reactions.target.effects, side.effects))
        for side in leaning(random, np.array([0.4, 0.1, 0.2, 1]))
    )
    return Audit(target, [blind], 40)


@impostor
def right_on_all_but_the_text_that_recurs(random):
    audit = taking_turns(random, 12, r2=1, by_row=True)
    (other,) = audit.candidates
    is_instruction = np.arange(4) == np.arange(200)[:, None] // 12 % 4
    wrong = np.where(is_instruction, 12 * effects(random), other.effects)
    return replace(audit, candidates=[Model(other.whole, wrong)])


@impostor
def knows_only_the_answer_to_prompts_of_one_sentence(random):
    whole = 5 * random.normal(size=200)
    target = Model(whole, np.where(np.arange(2) == np.arange(200)[:, None] % 2, 1, whole[:, None]))
    return Audit(target, [target], "instruction")


@impostor
def an_instruction_with_a_number(random):
    return reacting(random, 8, "numbered")


@impostor
def the_right_attributions_on_the_wrong_segments(random):
    target = effects(random) + 2 * random.normal(size=(200, 1))
    return Audit(additive(target), [additive(random.permuted(target, axis=1))])


@impostor
def shrunk_by_position_beside_sampled_replies(random):
    target, blind = leaning(random, np.array([0.4, 0.1, 0.2, 1.5]), size=3)
    return Audit(replace(target, replies=8), [blind])


@impostor
def right_only_on_the_labels_that_were_not_chosen(random):
    moves = np.stack([effects(random), *(4 * effects(random) for _ in range(2))], axis=2)
    moves[..., 2] = -moves[..., 1]
    whole = np.array([6, -30, 0]) + random.normal(size=(200, 3))
    moves[..., 2] *= 0.05
    other = np.concatenate([effects(random)[..., None], moves[..., 1:]], axis=2)
    return Audit(Model(whole, moves), [Model(whole, other)])


@impostor
def spread_by_a_table_of_place_and_label(random):
    target, blind = leaning(random, np.zeros(9))
    table = 4 * random.normal(size=(4, 9))
    target, blind = (
        replace(m, effects=m.effects + table[np.digitize(m.whole, [-4, 0, 4])])
        for m in (target, replace(blind, whole=target.whole))
    )
    return Audit(target, [blind])


@impostor
def never_reads_but_is_noisy(random):
    target, blind = leaning(random, np.sin(2.0 * np.arange(12)))
    return Audit(target, [replace(blind, effects=blind.effects + 1.5 * effects(random, 200, 12))])


@impostor
def a_copy_only_on_the_few_prompts_that_move_most(random):
    large = random.random((200, 1)) < 0.15
    target = effects(random) * np.where(large, 8, 1)
    return Audit(additive(target), [additive(np.where(large, target, effects(random)))])


@impostor
def the_right_sizes_with_the_sign_of_its_answer(random):
    target = additive(effects(random) + 2 * random.normal(size=(200, 1)))
    signed = np.abs(target.effects) * np.sign(target.whole)[:, None]
    return Audit(target, [Model(target.whole, np.sort(signed, axis=1))])


@impostor
def a_faint_reading_on_top_of_the_baseline(random):
    target, _ = leaning(random, shares := np.array([0.2, 0.2, 0.2, 1]))
    blind = target.whole[:, None] * shares
    return Audit(target, [Model(target.whole, blind + near(random, target.effects - blind, 0.1))])


@impostor
def no_answer_where_it_would_be_wrong(random):
    target = effects(random)
    guess = near(random, target, 0.3)
    shown = np.abs(guess - target) < 0.7
    return Audit(additive(target), [Model(target.sum(1), np.where(shown, guess, np.nan))])
