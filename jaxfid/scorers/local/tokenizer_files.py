"""A checkpoint's tokenizer and chat template, from wherever tools save them."""

import json
from pathlib import Path
from typing import Any

from jaxfid.core.errors import JaxfidError, first_line, listed
from jaxfid.models.checkpoint import files_in
from jaxfid.runtime.remembered import remembered

#: Processors keep a template in these, where `AutoTokenizer` does not look.
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json", "preprocessor_config.json")


def load_tokenizer(folder: Path, name: str) -> Any:
    """A `transformers` tokenizer, with the chat templates that the folder holds."""
    try:
        tokenizer = remembered(_auto_tokenizer, folder, files=files_in(folder))
    except Exception as error:  # Each tokenizer format fails in its own way.
        raise JaxfidError(f"Cannot load the tokenizer of {name}: {first_line(error)}") from None
    tokenizer.chat_template = tokenizer.chat_template or _processor_template(folder)
    prepared(tokenizer, name, f"Put its tokenizer.json in {folder}.")
    # The one setting that a pickled backend loses.
    tokenizer.backend_tokenizer.encode_special_tokens = tokenizer.split_special_tokens
    return tokenizer


def prepared(tokenizer: Any, name: str, fix: str = "Give the one that AutoTokenizer loads.") -> Any:
    """Stops it from cutting and padding."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()) + 2:
        raise JaxfidError(f"{name} has no vocabulary in a fast tokenizer. {fix}")
    backend.no_truncation()
    backend.no_padding()
    return tokenizer


def chosen_template(tokenizer: Any, name: str) -> str:
    """Of several named templates, the default or the only one."""
    templates = tokenizer.chat_template
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    if not isinstance(templates, dict):
        return templates
    if "default" in templates or len(templates) == 1:
        return templates.get("default") or next(iter(templates.values()))
    raise JaxfidError(
        f"{name} has the chat templates {listed(sorted(templates))}, and none is the default. "
        "Save one as chat_template.jinja, or give the model `template: plain`."
    )


def unknown_token(backend: Any) -> int | None:
    if text := getattr(backend.model, "unk_token", None):
        return backend.token_to_id(text)
    return backend.token_to_id("<unk>")


def _auto_tokenizer(folder: Path) -> Any:
    """`AutoTokenizer` imports torch wherever that is installed. What it returns does not."""
    from transformers import AutoTokenizer

    # Where mistral-common is installed, Mistral's would have no offsets and no template.
    options = {"trust_remote_code": False, "mistral_format": False}
    tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    if _asks_for_mistral_fix(tokenizer):
        return AutoTokenizer.from_pretrained(folder, **options, fix_mistral_regex=True)
    return tokenizer


def _asks_for_mistral_fix(tokenizer: Any) -> bool:
    """transformers warns, and leaves this mark, where a Mistral tokenizer has the wrong regex."""
    marked = getattr(tokenizer.backend_tokenizer, "fix_mistral_regex", None) is False
    return marked and tokenizer.init_kwargs.get("fix_mistral_regex") is None


def _processor_template(folder: Path) -> Any:
    for path in filter(Path.is_file, (folder / name for name in _PROCESSOR_FILES)):
        try:
            if template := json.loads(path.read_bytes()).get("chat_template"):
                return template
        except (ValueError, AttributeError):
            raise JaxfidError(f"{path} is damaged. Download it again.") from None
    return None
