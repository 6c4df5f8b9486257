"""Small tokenizers of both common kinds, trained here on a few words."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHAT = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
#: As Llama 2's: a space stands between the prompt and the reply.
SPACED = (
    "{% for m in messages %}"
    "{{ ' ' ~ m.content ~ '</s>' if m.role == 'assistant' "
    "else '[INST] ' ~ m.content ~ ' [/INST]' }}"
    "{% endfor %}"
)
WORDS = ["yes", "no", "Yes", "No", "safe", "un", "ish", "user", "assistant", "Answer", "Is", "it"]


def save_tokenizer(folder, kind, template=CHAT):
    """Each of `WORDS` is one token, with a space and without; anything else is spelt out."""
    from transformers import PreTrainedTokenizerFast

    if kind == "byte-level":
        tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        texts = [f"{word}\n.\n {word}" for word in WORDS]
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        alphabet = [*map(chr, range(33, 127)), "\n", "▁"]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(prepend_scheme="first"),
                pre_tokenizers.Split("\n", "isolated"),
                pre_tokenizers.Punctuation(),
            ]
        )
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        texts = [f"{word}\n{word}" for word in WORDS]
    controls = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        special_tokens=controls, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(
        folder
    )
    return folder
