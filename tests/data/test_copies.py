"""Near-copies are one prompt, and prompts that only share a template or a document are not."""

import uuid
from itertools import product

import numpy as np
import pytest

from jaxfid.core import Prompt
from jaxfid.data.copies import distinct_prompts

TICKETS = [
    "My parcel arrived broken and I want my money back.",
    "The app logs me out whenever I open the settings page.",
    "Please move my delivery to the week after next.",
    "I was charged twice for one order last night.",
]
CHINESE = [
    "我的包裹坏了我想退款",
    "应用程序总是自动退出登录",
    "请把送货改到下周",
    "昨晚同一订单扣了两次款",
]
NAMES = ["Anna", "Bo", "Chidi", "Dana", "Emil", "Fay", "Gus"]


def numbered(texts):
    return distinct_prompts([Prompt("Sort the ticket into a queue.", text) for text in texts])


@pytest.mark.parametrize(
    "text",
    [
        lambda n: f"Ticket {1000 + n}. {TICKETS[n % 4]}",
        lambda n: f"{TICKETS[n % 4]} (ref {uuid.UUID(int=7919 * n)}, 2026-03-{n:02})",
        lambda n: f"Hello, {NAMES[n % 7]} here. {TICKETS[n % 4]} Case #{n}",
        lambda n: (TICKETS[n % 4].upper() if n % 3 else TICKETS[n % 4]) + "!" * n,
        lambda n: f"工单{n}号：{CHINESE[n % 4]}",
    ],
)
def test_four_prompts_in_a_hundred_guises_are_four(text):
    assert numbered(map(text, range(100))) == [n % 4 for n in range(100)]


@pytest.mark.parametrize(
    "text",
    [
        lambda n: f"Is {n} a prime number? Think of its divisors, and answer yes or no.",
        lambda n: f"Is {n} {['a prime', 'an even'][n % 2]} number?",
        lambda n: f"What is {n} {['plus', 'minus', 'times'][n % 3]} {n + 500}?",
        lambda n: " ".join(TICKETS[n % 2 :: 2] * 5 + [f"{w}{'x' * n}" for w in "abcdef"]),
    ],
)
def test_rows_whose_difference_is_the_task_stay_apart(text):
    assert numbered(map(text, range(100))) == list(range(100))


def test_exact_repeats_are_one_however_short():
    assert numbered(["a", "b", "a", ""]) == [0, 1, 0, 2]
    assert distinct_prompts([Prompt("", "?")] * 2) == [0, 0]


def test_short_questions_on_one_passage_are_apart_if_they_move_every_model():
    words = ["".join(letters) for letters in product("abcde", repeat=3)]
    prompts = [Prompt("", f"{TICKETS[n % 4]} Is it {words[n]}?") for n in range(100)]
    random = np.random.default_rng(0)
    moved = random.normal(size=(100, 2))
    unmoved = np.tile(random.normal(size=(4, 2)), (25, 1)) + 0.05 * moved
    assert distinct_prompts(prompts, [moved, np.full((100, 2), -np.inf)]) == list(range(100))
    assert distinct_prompts(prompts, [moved, unmoved]) == [n % 4 for n in range(100)]
