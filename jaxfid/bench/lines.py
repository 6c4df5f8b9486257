"""A line of bench.csv."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Line:
    """One method on one workload. What was not measured is None."""

    unit: str | None = None
    method: str
    seconds: float
    ablations_per_second: float | None = None
    tree_tokens_per_second: float | None = None
    jaxfid_speedup: float | None = None
    share_of_ceiling: float | None = None
    matmul_gflops: float | None = None
    largest_difference: float | None = None
    agrees: bool | None = None
    tree_tokens: int | None = None
    padding: float | None = None
    shapes: int | None = None
    compilations: int | None = None
    compile_seconds: float | None = None
    peak_memory_gb: float | None = None
    prompts: int | None = None
    ablations: int | None = None
    model: str
    task: str | None = None
    dtype: str | None = None
    device: str | None = None
    chunk: int | None = None
    workload: str
    attention: str | None = None
    dispatches: int | None = None
    interleaved: bool | None = None
    main_thread_seconds: float | None = None
    python_seconds: float | None = None
    tokenising_seconds: float | None = None
    main_thread_ratio: float | None = None
    python_ratio: float | None = None
    float32_error: float | None = None
    next_token_float32_error: float | None = None
    cpu_seconds: float | None = None
