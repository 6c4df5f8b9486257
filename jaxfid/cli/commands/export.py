"""`command=export`: stored scores in the TSV layout of the authors' release."""

from jaxfid.core.errors import JaxfidError, listed
from jaxfid.paper.released.export import tables_of
from jaxfid.report.folder import OutputFolder
from jaxfid.run import Run
from jaxfid.study.old import with_ids
from jaxfid.study.planning import beyond_the_release
from jaxfid.study.workspace import Workspace, inputs_of


def main(workspace: Workspace, out: OutputFolder) -> None:
    run = Run(workspace)
    exports = {}
    for work in run.plan(stored_only=True):
        if keys := beyond_the_release(work.task, workspace.settings.ablation):
            raise JaxfidError(
                f"The authors' layout has no place for {listed(keys)}. Read prompts.parquet and "
                "segments.parquet, which command=compare writes."
            )
        study = run.collector.collect(work, stored_only=True)
        assert study is not None
        folder = f"{study.task.name}/{study.ablation.unit}"
        exports[folder] = (
            study,
            {
                f"{folder}/{name}": with_ids(study, table, "prompt_idx")
                for name, table in tables_of(study)
            },
        )
    tables = {name: table for _, own in exports.values() for name, table in own.items()}
    out.protect(inputs_of(workspace))
    out.reserve(tables)
    # published:all would read an earlier export's models as part of this one.
    out.remove(lambda name: name.rpartition("/")[0] in exports)
    for name, table in tables.items():
        out.write_table(name, table)
    for folder, (study, _) in exports.items():
        print(f"Exported {len(study.models)} models to {out.path / folder}")
