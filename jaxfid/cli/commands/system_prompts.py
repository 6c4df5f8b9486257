"""`+experiment=system_prompts`: find or read the prompts, score every condition, and report."""

import time
from dataclasses import replace
from pathlib import Path

from jaxfid import devices
from jaxfid.cli.commands.run import finish
from jaxfid.data.tasks import readout_of
from jaxfid.experiments.system_prompts.conditions import assemble_conditions, jobs_of, plans_of
from jaxfid.experiments.system_prompts.findings import findings_of, print_tables
from jaxfid.experiments.system_prompts.prompts import write_prompts
from jaxfid.experiments.system_prompts.search import optimise
from jaxfid.experiments.system_prompts.workload import baseline_plan, given_prompts
from jaxfid.report.files import write_table
from jaxfid.report.terminal import print_results
from jaxfid.results import analyse, requested
from jaxfid.workspace import Workspace


def main(workspace: Workspace, out: Path) -> None:
    settings, started = workspace.settings, time.perf_counter()
    chosen, extras = requested(settings)
    baseline = baseline_plan(workspace)
    task, prompts = baseline.task.settings, given_prompts(workspace)
    if prompts is None:
        prompts, trees = optimise(workspace, task)
        write_prompts(out / "system_prompts.yaml", prompts)
        write_table(out / "optimisation.csv", trees)

    plans = plans_of(baseline, prompts)
    readout = replace(readout_of(task), extras=extras)
    shelves = workspace.shelves(jobs_of(plans), readout)
    results = []
    if devices.is_leader():
        conditions = assemble_conditions(prompts, plans, shelves, readout, workspace)
        result = analyse(conditions.baseline, chosen, settings)
        findings, tables = findings_of(conditions)
        results.append(replace(result, findings=[*result.findings, *findings]))
        write_table(out / "conditions.parquet", conditions.table())
        for name, table in tables.items():
            write_table(out / "figures" / f"{name}.csv", table)
        print_results(result)
        print_tables(tables)
    finish(workspace, out, results, started)
