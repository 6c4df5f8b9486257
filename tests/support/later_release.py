"""Folders in the authors' later layout, with prompts of our own and made-up scores."""

import re

import numpy as np
import pandas as pd
from scipy.special import log_softmax

SYSTEM = ["Compare the two notes.", " Reply with one word."]
#: The release's names for each task's labels, and how it writes the answers.
LABELS = {
    "boolq": (["true", "false"], ["True", "False"]),
    "anli_r3": (["entailment", "contradiction", "neutral"], ["0", "2", "1"]),
    "winogrande": (["option 1", "option 2"], ["1", "2"]),
    "race": (list("ABCD"), list("ABCD")),
    "lambada": ([], ["home", "NA"]),
}
_ODD = [' She said "no"\ttwice.', " NA;", " =SUM(A1) is no formula!", " Café, 通义?"]


def sentences_of(row):
    """Cut by hand, with what a TSV file must quote."""
    middle = [_ODD[(row + step) % len(_ODD)] for step in range(row % 3 + 1)]
    return [
        f"Note:\nThe ferry left at {row} sharp.",
        *middle,
        " It rained.\n\n",
        "Claim:\nIt left.",
    ]


def segment_lines(task, rows, unit="sentence", share=0.2):
    lines, answers = [], LABELS[task][1]
    for row in rows:
        messages = [SYSTEM, sentences_of(row)]
        if unit == "word":
            messages = [re.findall(r" ?\w+", "".join(parts)) for parts in messages]
        own = [
            {"message_idx": turn, "message_role": role, "message_seg_idx": at, "segment_text": text}
            for turn, role in enumerate(["system", "user"])
            for at, text in enumerate(messages[turn])
        ]
        head = {"prompt_idx": row, "answer": answers[row % len(answers)]}
        lines += [
            head | {"seg_idx": index} | one | {"n_segments": len(own)}
            for index, one in enumerate(own)
        ]
    table = pd.DataFrame(lines)
    return table if unit == "sentence" else table.sample(frac=share, random_state=0).sort_index()


def write_release(root, task, rows=range(12), unit="sentence"):
    """A hosted `gpt-4o` and an open `open-7b`. Gives the folder."""
    folder, lines, labels = root / task / unit, segment_lines(task, rows, unit), LABELS[task][0]
    folder.mkdir(parents=True)
    write(folder, "segments", lines)
    originals = pd.DataFrame({"prompt_idx": lines["prompt_idx"].unique(), "kind": "orig"})
    variants = pd.concat([originals, lines[["prompt_idx", "seg_idx"]].assign(kind="ablated")])
    random = np.random.default_rng(0)
    shared = random.normal(size=(len(variants), len(labels) + 1))
    for name in ("gpt-4o", "open-7b"):
        values = log_softmax(2 * shared + random.normal(size=shared.shape), axis=1)
        own = lines.assign(original_result_available=True, segment_result_available=True)
        if name == "gpt-4o":
            own = own.assign(original_request_status="ok", segment_request_status="ok")
        else:
            for column in ("attention_mean", "delta_norm_postnorm", "w_dot_delta_z_postnorm"):
                own[column] = random.random(len(own))
            own["w_norm"] = 4.0
        if labels:
            tokens = pd.concat(
                variants.assign(label=label, token=label.replace(" ", "_"), logprob=column)
                for label, column in zip(labels, values.T, strict=False)
            )
            summed = {"logprob_granularity": "label_aggregate"} if name == "gpt-4o" else {}
            write(folder, f"{name}_tokens", tokens.assign(**summed))
        else:
            first = pd.Series(values[: len(originals), 0], originals["prompt_idx"])
            own["orig_completion_logprob"] = own["prompt_idx"].map(first)
            own["ablated_completion_logprob"] = values[len(originals) :, 0]
        write(folder, f"{name}_segment", own)
    return folder


def write(folder, stem, table):
    table.to_csv(folder / f"{stem}.tsv.gz", sep="\t", index=False)


def read(folder, stem):
    texts = dict.fromkeys(["answer", "label", "token", "segment_text"], str)
    path = folder / f"{stem}.tsv.gz"
    return pd.read_csv(path, sep="\t", dtype=texts, keep_default_na=False, na_values=[""])
