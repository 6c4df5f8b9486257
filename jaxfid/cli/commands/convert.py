"""`command=convert`: each local model as an Orbax checkpoint, usable as an entry of `models`."""

from jaxfid import devices
from jaxfid.errors import JaxfidError
from jaxfid.models import orbax_io
from jaxfid.models.checkpoint import ORBAX_FOLDER, ORBAX_MARKER
from jaxfid.models.loading import read_weights
from jaxfid.report.folder import OutputFolder
from jaxfid.store.atomic import write_bytes, write_json
from jaxfid.study.names import file_names
from jaxfid.workspace import Workspace


def main(workspace: Workspace, out: OutputFolder) -> None:
    scorers = list(workspace.local.values())
    if len(scorers) < len(workspace.names):
        raise JaxfidError("Only models with weights can be converted. Remove the others.")
    folders = file_names([scorer.name for scorer in scorers])
    for scorer in scorers:
        folder, checkpoint = out.path / folders[scorer.name], scorer.checkpoint
        if folder.resolve() == checkpoint.folder.resolve():
            raise JaxfidError(f"{folder} is the model itself. Choose another out=DIR.")
        scorer.geometry()
        marker = {"source": scorer.model.id, "weights": scorer.weights_hash, "dtype": scorer.dtype}
        if devices.is_leader():
            (folder / ORBAX_MARKER).unlink(missing_ok=True)
            for path in checkpoint.small_files():
                write_bytes(folder / path.name, path.read_bytes())
        orbax_io.write_weights(
            folder / ORBAX_FOLDER,
            read_weights(checkpoint, scorer.config, scorer.dtype, scorer.mesh),
        )
        if devices.is_leader():
            write_json(folder / ORBAX_MARKER, marker)
            print(f"{scorer.name} in {scorer.dtype}: use it as models=[{folder}]")
