"""Finding a checkpoint's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxfid.errors import JaxfidError, first_line, listed

ORBAX_FOLDER = "orbax"
#: Written last by a conversion; holds the hashes of the weights it was made from.
ORBAX_MARKER = "jaxfid.json"

#: Format 1 stores were keyed by these files.
FIRST_FILES = (
    "config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
)
#: Every file but the weights that can change a score.
SMALL_FILES = (
    *FIRST_FILES,
    "additional_chat_templates/*",
    "processor_config.json",
    "preprocessor_config.json",
    "config.*.json",
    "*.model",
    "*.tiktoken",
    "tekken.json",
)
_ADAPTER_CONFIG = "adapter_config.json"
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """A hub model is downloaded once and then read from the cache, so it does not drift."""

    id: str
    revision: str | None = None

    @cached_property
    def on_hub(self) -> bool:
        return not Path(self.id).expanduser().is_dir()

    @cached_property
    def folder(self) -> Path:
        """The folder with the config and tokenizer. Downloads no weights."""
        if not self.on_hub:
            folder = Path(self.id).expanduser()
        else:
            cached = self._cached()
            vocabulary = [*cached.glob("tokenizer.*"), *cached.glob("vocab.*")] if cached else []
            if cached and vocabulary and _has_all_weights(cached):
                folder = cached
            else:
                folder = self._download([*SMALL_FILES, _ADAPTER_CONFIG], self.revision)
        if adapters := sorted(path.name for path in folder.glob("adapter_*")):
            raise JaxfidError(
                f"{self.id} holds an adapter ({listed(adapters)}), which jaxfid does not apply. "
                "Merge it into the weights with PEFT's merge_and_unload(), and save those in a "
                "folder of their own."
            )
        if not (folder / "config.json").is_file():
            raise JaxfidError(f"{self.id} has no config.json, so it is not a model checkpoint.")
        return folder

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.on_hub else None

    @property
    def is_orbax(self) -> bool:
        return (self.folder / ORBAX_MARKER).is_file()

    @property
    def has_weights(self) -> bool:
        return self.is_orbax or any(self.folder.glob("*.safetensors"))

    @property
    def has_pickles(self) -> bool:
        return any(path.suffix in (".bin", ".pt", ".pth") for path in self.folder.iterdir())

    @property
    def at_hand(self) -> bool:
        """Whether its weights can be read with no download."""
        try:
            folder = self._cached() if self.on_hub else self.folder
        except JaxfidError:
            return False
        return folder is not None and _has_all_weights(folder)

    def small_files(self, patterns: Sequence[str] = SMALL_FILES) -> list[Path]:
        found = {path for pattern in patterns for path in self.folder.glob(pattern)}
        return sorted(filter(Path.is_file, found))

    def weight_files(self) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        single, index = self.folder / _SINGLE, self.folder / _INDEX
        if self.on_hub and not (single.exists() or index.exists()):
            self._download([_SINGLE, _INDEX], self.commit)
        if single.exists():
            return [single]
        if not index.exists():
            raise JaxfidError(
                f"{self.id} has no {_SINGLE}. Pickled weights (.bin, .pt) can run code and are "
                "never loaded: convert them to safetensors."
            )
        names = _shards(index)
        if self.on_hub and not all((self.folder / name).exists() for name in names):
            self._download(names, self.commit)
        if absent := [name for name in names if not (self.folder / name).exists()]:
            raise JaxfidError(f"{self.id} lacks {listed(absent)}. Download it again.")
        return [self.folder / name for name in names]

    def _cached(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        if self.id.count("/") > 1 or self.id.startswith((".", "/", "~")):
            raise JaxfidError(f"Unknown model {self.id!r}: there is no such folder.")
        try:
            found = try_to_load_from_cache(self.id, "config.json", revision=self.revision)
        except ValueError:
            return None
        return Path(found).parent if isinstance(found, str) else None

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            return Path(snapshot_download(self.id, revision=revision, allow_patterns=patterns))
        except errors.GatedRepoError:
            raise JaxfidError(
                f"The model {self.id} is gated. Accept its licence on its Hugging Face page, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from None
        except errors.RevisionNotFoundError:
            raise JaxfidError(f"The model {self.id} has no revision {revision!r}.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise JaxfidError(
                f"Unknown model {self.id!r}: it is no preset, folder or public hub id. Check the "
                "spelling; for a private model, set HF_TOKEN."
            ) from None
        except Exception as error:  # Network failures come in the HTTP library's own types.
            raise JaxfidError(
                f"The model {self.id!r} is no preset or folder, and cannot be fetched from the "
                f"hub ({first_line(error)}). Check the name and the network, or give a folder."
            ) from None


def _has_all_weights(folder: Path) -> bool:
    if (folder / ORBAX_MARKER).exists() or (folder / _SINGLE).exists():
        return True
    try:
        return all((folder / name).exists() for name in _shards(folder / _INDEX))
    except JaxfidError:
        return False


def _shards(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise JaxfidError(f"{index} is damaged. Download the checkpoint again.") from None
