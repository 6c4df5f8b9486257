"""A real tokenizer with few tokens. Loading and reading out 49,000 outweighs a tiny model."""

import json
from itertools import pairwise
from pathlib import Path

import jaxfid
from jaxfid.config.presets import CONF
from support.reference import SMOL, STORY, spellings

_COMMONEST = 2500
_WORDS = (
    "yes no true false positive negative neutral good bad safe unsafe maybe entailment "
    "contradiction system user assistant answer row judge zebra"
)


def save_pruned(folder):
    """SmolLM2's first merges, and all that the shipped texts and the usual labels need.

    Those are therefore split as the whole vocabulary splits them.
    """
    from transformers import AutoTokenizer

    whole = AutoTokenizer.from_pretrained(SMOL)
    whole.save_pretrained(folder)
    path = Path(folder) / "tokenizer.json"
    saved = json.loads(path.read_bytes())
    vocabulary, merges = saved["model"]["vocab"], [tuple(two) for two in saved["model"]["merges"]]
    ranks = {two: rank for rank, two in enumerate(merges)}
    split = whole.backend_tokenizer.pre_tokenizer.pre_tokenize_str
    words = {word for text in [whole.chat_template, *_texts()] for word, _ in split(text)}
    kept = {*merges[:_COMMONEST], *(two for word in words for two in _merges_of(word, ranks))}
    dropped = {a + b for a, b in merges} - {a + b for a, b in kept}
    tokens = [token for token in sorted(vocabulary, key=vocabulary.get) if token not in dropped]
    # As many as a mesh can split evenly.
    tokens += sorted(dropped, key=vocabulary.get)[: -len(tokens) % 192]
    saved["model"]["vocab"] = {token: number for number, token in enumerate(tokens)}
    saved["model"]["merges"] = sorted(kept, key=ranks.get)
    path.write_text(json.dumps(saved))
    return str(folder)


def _texts():
    shipped = Path(jaxfid.__file__).parent / "data" / "shipped"
    files = [*shipped.glob("*.jsonl"), *(CONF / "task").glob("*.yaml")]
    labels = [spelling for word in _WORDS.split() for spelling in spellings(word)]
    return [*labels, 2 * STORY, *(path.read_text() for path in files)]


def _merges_of(word, ranks):
    parts = list(word)
    while found := [(ranks[two], at) for at, two in enumerate(pairwise(parts)) if two in ranks]:
        _, at = min(found)
        yield parts[at], parts[at + 1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
