"""The settings of the benchmark."""

from dataclasses import dataclass, field

from jaxfid.config.choices import at_least, one_of
from jaxfid.core.errors import JaxfidError

UNITS = ("sentence", "word")
_FEATURES = ("gradients", "patching", "generation", "labels", "subsets", "hf", "experts")
FEATURES = (*_FEATURES, *(f"{feature}_2k" for feature in _FEATURES), "gradients_20k")
COMMANDS = ("check", "rerun", "rerun_subsets", "explain")
WORKLOADS = (*UNITS, "document_2k", "document_8k", "response", "host", *FEATURES, *COMMANDS)
_TRANSFORMERS = ("padded", "kv_reuse", "captum", "autograd", "generate")
BASELINES = (*_TRANSFORMERS, "llama_cpp", "openvino")


@dataclass
class BenchSettings:
    shape: str | None = None
    sentence_prompts: int = 12
    word_prompts: int = 1
    repeats: int = 3
    baselines: list[str] = field(default_factory=lambda: list(_TRANSFORMERS))
    workloads: list[str] = field(default_factory=lambda: list(UNITS))
    document_prompts: int = 1
    host_prompts: int = 600

    def __post_init__(self) -> None:
        if not self.workloads:
            raise JaxfidError("bench.workloads is empty. Choose some, such as [sentence,word].")
        for workload in self.workloads:
            one_of("bench.workloads entry", workload, *WORKLOADS)
        for baseline in self.baselines:
            one_of("bench.baselines entry", baseline, *BASELINES)
        for kind in ("sentence", "word", "document", "host"):
            at_least(f"bench.{kind}_prompts", getattr(self, f"{kind}_prompts"), 1)
        at_least("bench.repeats", self.repeats, 1)
