"""A folder of a model's files: the user's own, or one of the Hugging Face hub."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxfid.core.errors import JaxfidError, first_line


@dataclass(frozen=True)
class Repository:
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
            found = [try_to_load_from_cache(self.id, one, revision=self.revision) for one in names]
        except ValueError:
            return None
        return next((Path(one).parent for one in found if isinstance(one, str)), None)

    def fetch(self, patterns: Sequence[str], like: Path | None = None) -> Path:
        """Its folder, with the files that match. `like` is a cached folder, whose commit holds."""
        if folder := self.own_folder:
            return folder
        from huggingface_hub import errors, snapshot_download

        revision = like.name if like else self.revision
        try:
            return Path(snapshot_download(self.id, revision=revision, allow_patterns=[*patterns]))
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
            source = f"the hub at revision {self.revision!r}" if self.revision else "the hub"
            raise JaxfidError(
                f"The model {self.id!r} is no preset or folder, and cannot be fetched from "
                f"{source} ({first_line(error)}). Check the name and the network, or give a folder."
            ) from None
