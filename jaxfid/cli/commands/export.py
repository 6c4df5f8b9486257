"""`command=export`: stored scores in the TSV layout of the authors' release."""

from jaxfid.pipeline import Pipeline
from jaxfid.released.export import tables_of
from jaxfid.report.folder import OutputFolder
from jaxfid.workspace import Workspace


def main(workspace: Workspace, out: OutputFolder) -> None:
    pipeline = Pipeline(workspace, stored_only=True)
    for work in pipeline.plan():
        study = pipeline.study(work)
        folder = f"{study.task.name}/{study.ablation.unit}"
        for name, table in tables_of(study):
            out.write_table(f"{folder}/{name}", table)
        print(f"Exported {len(study.models)} models to {out.path / folder}")
