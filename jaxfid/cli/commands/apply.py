"""`command=apply`: estimate the target's attributions on new rows, from an audit's stand-in."""

import logging
from dataclasses import asdict, replace

from jaxfid.applying import apply_to, audited_task
from jaxfid.config.settings import Settings, TaskSettings
from jaxfid.core.errors import JaxfidError, counted, listed
from jaxfid.report.folder import OutputFolder
from jaxfid.standin.predictor import Predictor
from jaxfid.standin.recipe import wording_of
from jaxfid.study.workspace import Workspace, inputs_of

log = logging.getLogger("jaxfid")

_FILE = "estimates.parquet"


def main(workspace: Workspace, out: OutputFolder) -> None:
    settings = workspace.settings
    if not settings.stand_in.path:
        raise JaxfidError("Name the audit whose stand-in to use: stand_in.path=FOLDER.")
    predictor = Predictor.load(settings.stand_in.path)
    unset = [wording_of(one) for one in (workspace.presets.task("reviews"), TaskSettings())]
    if wording_of(settings.task) in unset:
        if not (settings.task.path or settings.task.dataset):
            raise JaxfidError("Name the rows to explain: task.path=FILE.")
        workspace.settings = replace(settings, task=audited_task(predictor, settings.task))
    out.protect(inputs_of(workspace))
    out.reserve([_FILE])
    # The default models are nobody's choice, and must not take the place of the audit's.
    entries = workspace.entries if settings.models != Settings().models else {}
    named = {name: asdict(entry) for name, entry in entries.items()}
    if (found := apply_to(predictor, workspace, named)) is None:
        return
    out.write_table(_FILE, found.segments)
    notes = list(found.notes)
    if found.skipped:
        notes.append(
            f"Left out: {listed([f'row {r} ({why})' for r, why in found.skipped.items()])}."
        )
    for note in notes:
        log.warning("Warning: %s", note)
    prompts = found.segments.groupby("row")["trusted"].all()
    calls = "one call to it for each" if settings.target else "no call to it"
    print(
        f"Estimated the attributions of {predictor.target} on "
        f"{counted(len(prompts), 'prompt')}, with {calls}. Trusted: {prompts.sum():,}."
        f"\n\nEstimates: {out.path / _FILE}"
    )
