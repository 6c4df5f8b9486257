"""What names a local model's scores: its files by content, its template and its precision."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from jaxfid import signals
from jaxfid.config.settings import Settings
from jaxfid.core import digest
from jaxfid.models.checkpoint import ORBAX_MARKER, Checkpoint, files_in

if TYPE_CHECKING:  # `make accelerator` lacks its libraries.
    from jaxfid.store.store import Store

#: Raised when a correction changes local scores, so that stored ones are computed again.
METHOD = 2


def weights_hash(checkpoint: Checkpoint, store: "Store") -> str:
    marker = checkpoint.folder / ORBAX_MARKER
    files = [marker] if checkpoint.is_orbax else checkpoint.weight_files()
    hashes = _hashes(files, checkpoint.folder, store)
    if adapter := checkpoint.adapter:
        hashes |= _hashes(adapter.files, adapter.folder, store)
    return digest(hashes)


def weights_fingerprint(checkpoint: Checkpoint, store: "Store", template: str, dtype: str) -> str:
    small = files_in(checkpoint.folder)
    files = [weights_hash(checkpoint, store), _hashes(small, checkpoint.folder, store)]
    if (folder := checkpoint.tokenizer_folder) != checkpoint.folder:
        files.append(_hashes(files_in(folder), folder, store))
    return digest([METHOD, *files, template, dtype, *corrected_signals()])


def through_transformers(fingerprint: str, version: str) -> str:
    """Its releases correct new architectures, so the scores of two are never blended."""
    return digest(["transformers", version, fingerprint])


def corrected_signals() -> list[str]:
    return [signal.key for signal in signals.chosen(Settings()) if signal.version > 1]


def _hashes(files: Sequence[Path], folder: Path, store: "Store") -> dict[str, str]:
    names = [path.relative_to(folder).as_posix() for path in files]
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(store.file_hash, files), strict=True))
