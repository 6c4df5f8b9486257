"""Finding a model's files: its weights, any adapter, and its tokenizer."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from jaxfid.config.model import ModelSettings
from jaxfid.core import Note
from jaxfid.core.errors import JaxfidError, first_line, listed
from jaxfid.runtime.remembered import remembered

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_TABLES = ("embed_tokens", "embed_in", "wte", "lm_head", "embed_out")

ORBAX_FOLDER = "orbax"
#: Written last by a conversion; holds the hashes of the weights it was made from.
ORBAX_MARKER = "jaxfid.json"

#: Every file but the weights that can change a score.
SMALL_FILES = [
    "config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "processor_config.json",
    "preprocessor_config.json",
    "config.*.json",
    "*.model",
    "*.tiktoken",
    "tekken.json",
]
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_NO_PICKLES = "Pickled weights (.bin, .pt) can run code and are never loaded: use safetensors."
_VOCABULARIES = ("tokenizer.*", "vocab.*", "tekken.json", "*.model", "*.tiktoken")
_TEMPLATES = ["chat_template.*", "tokenizer_config.json", "additional_chat_templates/*"]
_ANY_WEIGHTS = (ORBAX_MARKER, _INDEX, "model*.safetensors", "pytorch_model*")
#: PEFT caches an adapter without its tokenizer, so the hub is always asked for all of these.
_OF_AN_ADAPTER = [*SMALL_FILES, ADAPTER_CONFIG, ADAPTER_WEIGHTS]


@dataclass(frozen=True)
class Repository:
    """A folder of a model's files: the user's own, or one of the Hugging Face hub."""

    id: str
    revision: str | None = None

    @property
    def own_folder(self) -> Path | None:
        """None for a hub id."""
        folder = Path(self.id).expanduser()
        return folder if folder.is_dir() else None

    def cached(self, *names: str) -> Path | None:
        """Its folder, if that needs no download. The hub's cache must hold one of the files."""
        if folder := self.own_folder:
            return folder
        from huggingface_hub import try_to_load_from_cache

        if self.id.count("/") > 1 or self.id.startswith((".", "/", "~")):
            raise JaxfidError(f"Unknown model {self.id!r}: there is no such folder.")
        try:
            paths = [
                try_to_load_from_cache(self.id, name, revision=self.revision) for name in names
            ]
        except ValueError:
            return None
        return next((Path(path).parent for path in paths if isinstance(path, str)), None)

    def fetch(self, patterns: list[str], like: Path | None = None) -> Path:
        """Its folder, with the files that match. `like` is a cached folder, whose commit holds."""
        if folder := self.own_folder:
            return folder
        from huggingface_hub import errors, snapshot_download

        revision = like.name if like else self.revision
        try:
            with _one_progress_line(self.id) as bar:
                options: Any = {"revision": revision, "allow_patterns": patterns, "tqdm_class": bar}
                return Path(snapshot_download(self.id, **options))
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
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            if getattr(response, "status_code", None) == 403:
                raise JaxfidError(
                    f"The hub refuses access to {self.id} (403). If it is gated, accept its "
                    "licence, and let your token read gated models in the token's settings."
                ) from None
            source = f"the hub at revision {self.revision!r}" if self.revision else "the hub"
            raise JaxfidError(
                f"The model {self.id!r} is no preset or folder, and cannot be fetched from "
                f"{source} ({first_line(error)}). Check the name and the network, or give a folder."
            ) from None


@contextmanager
def _one_progress_line(name: str) -> Iterator[Any]:
    """The hub would leave three bars for each fetch. Only the bytes show, while they come."""
    from huggingface_hub.utils.tqdm import tqdm

    with ExitStack() as bars:

        class Bar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                if options.get("name") != "huggingface_hub.snapshot_download":
                    options["disable"] = True
                line = f"Downloading {name} " + "{percentage:3.0f}%|{bar}| {n_fmt}B of {total_fmt}B"
                super().__init__(*arguments, **options | {"bar_format": line, "leave": False})
                bars.callback(self.close)

        yield Bar


@dataclass(frozen=True)
class Adapter:
    """A PEFT adapter's files. `lora.py` merges one into the weights."""

    id: str
    folder: Path

    @cached_property
    def fields(self) -> dict[str, Any]:
        path = self.folder / ADAPTER_CONFIG
        if not (fields := _fields_in(path)).get("peft_type"):
            raise JaxfidError(f"{path} is damaged. Save the adapter again with PEFT.")
        return fields

    @property
    def weights(self) -> Path:
        if not (path := self.folder / ADAPTER_WEIGHTS).is_file():
            raise JaxfidError(
                f"The adapter {self.id} has no {ADAPTER_WEIGHTS}. Pickled weights (.bin) can run "
                "code and are never loaded: save it again with PEFT."
            )
        return path

    @property
    def files(self) -> list[Path]:
        return [self.folder / ADAPTER_CONFIG, self.weights]

    @cached_property
    def vocabulary(self) -> int | None:
        """The rows of the embedding or head that it brings, as it does after tokens were added."""
        endings = tuple(f".{table}{via}.weight" for table in _TABLES for via in ("", ".base_layer"))
        tables = (shape for name, shape, _ in header(self.weights) if name.endswith(endings))
        return next((shape[0] for shape in tables), None)


@dataclass(frozen=True)
class Checkpoint(Repository):
    """A hub model is downloaded once and then read from the cache, so it does not drift.

    `id` may itself be an adapter, whose config then names the weights.
    """

    adapter_id: str | None = None
    tokenizer_id: str | None = None

    @classmethod
    def of(cls, model: ModelSettings) -> "Checkpoint":
        return cls(model.source, model.revision, model.adapter, model.tokenizer)

    @cached_property
    def adapter(self) -> Adapter | None:
        inside = _adapter_in(self._named_folder, self.id)
        if self.adapter_id is None:
            return inside
        if inside:
            raise JaxfidError(
                f"{self.id} holds an adapter, and `adapter` names another. Give the base model as "
                "the id, or merge the first with PEFT's merge_and_unload()."
            )
        repository = Repository(self.adapter_id)
        folder = repository.fetch(_OF_AN_ADAPTER, like=repository.cached(ADAPTER_CONFIG))
        if (given := _adapter_in(folder, self.adapter_id)) is None:
            raise JaxfidError(f"{self.adapter_id} has no {ADAPTER_CONFIG}, so it is no adapter.")
        return given

    @cached_property
    def base(self) -> "Checkpoint":
        """Where the config and the weights are. As in transformers, those beside an adapter win."""
        if self.adapter is None or self.adapter_id or files_in(self._named_folder, _ANY_WEIGHTS):
            return self
        if not (name := self.adapter.fields.get("base_model_name_or_path")):
            raise JaxfidError(
                f"The adapter {self.id} does not name its base model. Give both, as "
                f"{{id:BASE,adapter:{self.id}}}."
            )
        return Checkpoint(str(name), self.adapter.fields.get("revision"))

    @contextmanager
    def reading_base(self) -> Iterator[None]:
        """Where only an adapter's config names the base, an error says so."""
        base = self.base
        try:
            yield
        except JaxfidError as error:
            if base is self:
                raise
            raise JaxfidError(
                f"The adapter {self.id} names {base.id} as its base. {error} If that has moved, or "
                f"is a quantised copy, give the original, as {{id:BASE,adapter:{self.id}}}."
            ) from None

    @cached_property
    def folder(self) -> Path:
        """The folder of `base`, with its config. Downloads no weights."""
        with self.reading_base():
            if self.base is not self and self.base.adapter:
                raise JaxfidError("That is an adapter too.")
            if not ((folder := self.base._named_folder) / "config.json").is_file():
                raise JaxfidError(f"{self.base.id} has no config.json, so it is no checkpoint.")
        return folder

    @cached_property
    def tokenizer_folder(self) -> Path:
        """The given one; failing that the adapter's, which may have other tokens and a template."""
        if self.tokenizer_id:
            repository = Repository(self.tokenizer_id)
            cached = repository.cached("tokenizer_config.json", "tokenizer.json")
            if cached and files_in(cached, _VOCABULARIES):
                return cached
            return repository.fetch(SMALL_FILES)
        if self.adapter is None or (adapters := self.adapter.folder) == self.folder:
            return self.folder
        if files_in(adapters, _VOCABULARIES):
            return adapters
        if partial := files_in(adapters, _TEMPLATES):
            raise JaxfidError(
                f"{self.adapter.id} has {partial[0].name} and no vocabulary. Save the whole "
                "tokenizer there, or name one with the model's setting `tokenizer`."
            )
        return self.folder

    @property
    def on_hub(self) -> bool:
        return self.base.own_folder is None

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
            folder = self.cached("config.json", ADAPTER_CONFIG)
            if folder and (folder / ADAPTER_CONFIG).is_file():
                folder = self.base.cached("config.json")
        except JaxfidError:
            return False
        return folder is not None and _has_all_weights(folder)

    def origins(self) -> dict[str, str | None]:
        """For the manifest: the weights' commit, and the parts that come from elsewhere."""
        origins = {"revision": self.folder.name if self.on_hub else None}
        if self.adapter:
            origins |= {"base": self.base.id, "adapter": self.adapter.id}
        return origins | ({"tokenizer": self.tokenizer_id} if self.tokenizer_id else {})

    def notes(self) -> Iterator[Note]:
        if self.adapter and self.adapter.folder == self.folder:
            yield Note(
                "adapter_beside_weights",
                "its adapter is applied to the weights beside it; if those are merged already, "
                "remove the adapter's files",
            )

    def conversion(self) -> dict[str, Any]:
        """What `command=convert` recorded of the checkpoint that it read."""
        return _fields_in(self.folder / ORBAX_MARKER)

    def generation_configs(self) -> list[dict[str, Any]]:
        names = ("config.json", "generation_config.json")
        return [_fields_in(self.folder / name) for name in names]

    def stamps(self) -> dict[Path, int]:
        """When each file of its weights was written. A hash would read them all once more."""
        files = [*self.folder.glob("*.safetensors"), self.folder / ORBAX_MARKER]
        files += self.adapter.files if self.adapter else []
        return {file: file.stat().st_mtime_ns for file in files if file.exists()}

    def gathered_files(self) -> dict[str, Path]:
        """The small files that one folder would need to stand for this model, by their names."""
        folder = self.tokenizer_folder
        files = {path.relative_to(folder).as_posix(): path for path in files_in(folder)}
        return files | {"config.json": self.folder / "config.json"}

    def weight_files(self) -> list[Path]:
        """The safetensors files of `base`, downloaded if need be."""
        single, index = self.folder / _SINGLE, self.folder / _INDEX
        if not (single.exists() or index.exists()):
            self.base.fetch([_SINGLE, _INDEX], like=self.folder)
        if single.exists():
            return [single]
        if not index.exists():
            raise JaxfidError(f"{self.base.id} has no {_SINGLE}. {_NO_PICKLES}")
        names = _shards(index)
        if others := [name for name in names if not name.endswith(".safetensors")]:
            raise JaxfidError(f"{index} lists {listed(others)}. {_NO_PICKLES}")
        if not all((self.folder / name).exists() for name in names):
            self.base.fetch(names, like=self.folder)
        if absent := [name for name in names if not (self.folder / name).exists()]:
            raise JaxfidError(f"{self.base.id} lacks {listed(absent)}. Download it again.")
        return [self.folder / name for name in names]

    @cached_property
    def _named_folder(self) -> Path:
        folder = self.cached("config.json", ADAPTER_CONFIG)
        if not (folder and (folder / ADAPTER_CONFIG).is_file()):
            if not (folder and files_in(folder, _VOCABULARIES) and _has_all_weights(folder)):
                folder = self.fetch([*SMALL_FILES, ADAPTER_CONFIG])
            elif not (self.own_folder or _has_template(folder)):
                # Another tool may have cached the weights without it. The hub is asked once.
                with suppress(JaxfidError):  # A base model must still load with no network.
                    remembered(Repository.fetch, Repository(self.id), _TEMPLATES, folder)
        if (folder / ADAPTER_CONFIG).is_file():
            return self.fetch([*_OF_AN_ADAPTER, _SINGLE, _INDEX], like=folder)
        return folder


def header(path: Path) -> list[tuple[str, tuple[int, ...], str]]:
    """The name, shape and type of each tensor in a safetensors file."""
    try:
        with safe_open(path, framework="numpy") as file:
            parts = ((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118
            return [(name, tuple(part.get_shape()), part.get_dtype()) for name, part in parts]
    except SafetensorError as error:
        raise JaxfidError(f"{path} is damaged ({first_line(error)}). Download it again.") from None


def files_in(folder: Path, patterns: Sequence[str] = SMALL_FILES) -> list[Path]:
    paths = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(filter(Path.is_file, paths))


def _fields_in(path: Path) -> dict[str, Any]:
    """Empty if the file is absent, or holds no JSON object."""
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _adapter_in(folder: Path, name: str) -> Adapter | None:
    if not (files := sorted(path.name for path in folder.glob("adapter_*"))):
        return None
    if ADAPTER_CONFIG not in files:
        raise JaxfidError(
            f"{name} holds part of an adapter ({listed(files)}), and no {ADAPTER_CONFIG}. Save "
            "it again with PEFT's save_pretrained(), or remove those files."
        )
    return Adapter(name, folder)


def _has_template(folder: Path) -> bool:
    inline = _fields_in(folder / "tokenizer_config.json").get("chat_template")
    return bool(inline or files_in(folder, ["chat_template.*"]))


def _has_all_weights(folder: Path) -> bool:
    if (folder / ORBAX_MARKER).exists() or (folder / _SINGLE).exists():
        return True
    try:
        return all((folder / name).exists() for name in _shards(folder / _INDEX))
    except JaxfidError:
        return False


def _shards(index: Path) -> list[str]:
    try:
        return sorted(set(_fields_in(index)["weight_map"].values()))
    except (KeyError, TypeError, AttributeError):
        raise JaxfidError(f"{index} is damaged. Download the checkpoint again.") from None
