"""`command=convert`: each local model as an Orbax checkpoint, usable as an entry of `models`."""

from pathlib import Path

from jaxfid.core.errors import JaxfidError
from jaxfid.models.checkpoint import ORBAX_FOLDER, ORBAX_MARKER
from jaxfid.models.loading import read_weights, write_orbax
from jaxfid.report.folder import OutputFolder
from jaxfid.runtime import devices
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.study.study import file_names
from jaxfid.study.workspace import Workspace


def main(workspace: Workspace, out: OutputFolder) -> None:
    scorers = list(workspace.local.values())
    if len(scorers) < len(workspace.names):
        raise JaxfidError("Only models with weights can be converted. Remove the others.")
    folders = file_names([scorer.name for scorer in scorers])
    out.protect(scorer.checkpoint.folder for scorer in scorers if _lies_in(scorer, out))
    for scorer in scorers:
        name = folders[scorer.name]
        if (out.path / name).resolve() == scorer.checkpoint.folder.resolve():
            raise JaxfidError(f"{out.path / name} is the model itself. Choose another out=DIR.")
        files = [*_copies(scorer, name), f"{name}/{ORBAX_MARKER}"]
        out.reserve(files, folders=[f"{name}/{ORBAX_FOLDER}"])
    for scorer in scorers:
        _convert(scorer, out, folders[scorer.name])


def _lies_in(scorer: LocalScorer, out: OutputFolder) -> bool:
    return out.path.resolve() in scorer.checkpoint.folder.resolve().parents


def _copies(scorer: LocalScorer, name: str) -> dict[str, Path]:
    """The config and tokenizer files, by their names in the output folder."""
    return {f"{name}/{file}": path for file, path in scorer.checkpoint.gathered_files().items()}


def _convert(scorer: LocalScorer, out: OutputFolder, name: str) -> None:
    scorer.memory()
    marker: dict[str, object] = {"source": scorer.model.id, "weights": scorer.weights_hash}
    marker["dtype"] = dtype = scorer.stored_dtype if scorer.dtype == "auto" else scorer.dtype
    marker |= {"tied": scorer.config.tied, "vocabulary": scorer.config.vocabulary}
    weights = read_weights(scorer.checkpoint, scorer.config, dtype, scorer.mesh)
    # The marker goes first and comes back last, so that half a conversion never loads.
    out.remove(lambda old: old == f"{name}/{ORBAX_MARKER}")
    out.remove(lambda old: old.startswith(f"{name}/"))
    for copy, path in _copies(scorer, name).items():
        out.write(copy, path.read_bytes())
    with out.filling(f"{name}/{ORBAX_FOLDER}") as folder:
        write_orbax(folder, weights)
    out.write_json(f"{name}/{ORBAX_MARKER}", marker)
    if devices.is_leader():
        print(f"{scorer.name} in {dtype}: use it as models=[{out.path / name}]")
