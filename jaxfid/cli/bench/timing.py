"""Times jaxfid and the baselines in turn on the same prompts, after compilation."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxfid.cli.bench import probes
from jaxfid.engine.engine import Work
from jaxfid.errors import JaxfidError
from jaxfid.models.sharding import count_parameters
from jaxfid.records import Job, Readout, label_totals, log_odds_of
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.signals.outputs import LOG_PROBS

log = logging.getLogger(__name__)

#: The largest difference in log-odds that counts as agreement. bfloat16 has 8 bits.
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.5}

Baseline = Callable[[Job], list[float]]


@dataclass
class Timing:
    scorer: LocalScorer
    jobs: Sequence[Job]
    readout: Readout

    def jaxfid(self) -> np.ndarray:
        """Everything that a run does between text and scores, with all signals."""
        engine = self.scorer.engine()
        engine.work = Work()
        scores = {}
        for score in self.scorer.sweep(engine, self.jobs, self.readout):
            if score.status != "ok":
                raise JaxfidError(f"A benchmark prompt cannot be scored: {score.note}.")
            scores[score.prompt.key(score.edit)] = score.values[LOG_PROBS.name]
        ordered = [scores[job.prompt.key(edit)] for job in self.jobs for edit in job.variants]
        return log_odds_of(label_totals(np.array(ordered)))

    def warm_up(self) -> dict[str, Any]:
        with probes.compilations() as seconds:
            self.jaxfid()
        work = self.scorer.engine().work
        return {
            "tree_tokens": work.tokens,
            "padding": work.padding / (work.tokens + work.padding),
            "shapes": len(work.shapes),
            "compilations": len(seconds),
            "compile_seconds": sum(seconds),
            "peak_memory_gb": probes.peak_bytes() / 1e9,
        }

    def run(self, baselines: Mapping[str, Baseline], repeats: int) -> pd.DataFrame:
        """A line for each method. Ratios are taken within a round, and then their median."""
        scorer = self.scorer
        methods: dict[str, Callable[[], np.ndarray]] = {"jaxfid": self.jaxfid}
        for name, baseline in baselines.items():
            baseline(Job(self.jobs[0].prompt, self.jobs[0].edits[:1]))
            methods[name] = partial(self._each_job, baseline)
        probe = partial(probes.matmul_rates, scorer.dtype, scorer.mesh)
        rounds, answers, probed = [], {}, []
        for number in range(repeats):
            before, seconds = probe(), {}
            for name, method in methods.items():
                started = time.perf_counter()
                answers[name] = method()
                seconds[name] = time.perf_counter() - started
                # A shared machine's rate drifts, so it is taken on both sides of jaxfid's turn.
                if name == "jaxfid":
                    probed.append(np.mean([before, probe()], axis=0))
            rounds.append(seconds)
            timed = ", ".join(f"{name} {value:.1f} s" for name, value in seconds.items())
            log.info("Round %d of %d: %s", number + 1, repeats, timed)
        rates = np.array(probed)[:, np.median(probed, axis=0).argmax()]
        times, tokens = pd.DataFrame(rounds), scorer.engine().work.tokens
        least_seconds = 2 * count_parameters(scorer.config, "blocks") * tokens / rates
        differences = {name: np.abs(one - answers["jaxfid"]).max() for name, one in answers.items()}
        table = pd.DataFrame(
            {
                "seconds": times.median(),
                "ablations_per_second": sum(len(job.edits) for job in self.jobs) / times.median(),
                "tree_tokens_per_second": tokens / times.median(),
                "jaxfid_speedup": times.div(times["jaxfid"], axis=0).median(),
                "share_of_ceiling": times.rdiv(least_seconds, axis=0).median(),
                "matmul_gflops": np.median(rates) / 1e9,
                "largest_difference": pd.Series(differences),
            }
        )
        agrees = table["largest_difference"] <= TOLERANCE[scorer.dtype]
        return table.assign(agrees=agrees).reset_index(names="method")

    def _each_job(self, baseline: Baseline) -> np.ndarray:
        return np.concatenate([baseline(job) for job in self.jobs])
