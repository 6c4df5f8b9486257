"""Every setting, with its default. Configs are validated against these classes."""

from dataclasses import dataclass, field
from typing import Any

from jaxfid.config.api import ApiSettings, BudgetSettings
from jaxfid.config.audit import AuditSettings
from jaxfid.config.bench import BenchSettings
from jaxfid.config.choices import at_least, one_of
from jaxfid.config.runtime import DistributedSettings, EngineSettings, MeshSettings
from jaxfid.config.stand_in import StandInSettings
from jaxfid.config.task import AblationSettings, TaskSettings


@dataclass
class BootstrapSettings:
    resamples: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        at_least("bootstrap.resamples", self.resamples, 20)
        at_least("bootstrap.seed", self.seed, 0)


@dataclass
class IntegratedSettings:
    """When integrated gradients have taken enough steps."""

    tolerance: float = 0.02
    max_steps: int = 65

    def __post_init__(self) -> None:
        at_least("integrated.tolerance", self.tolerance, 0)
        at_least("integrated.max_steps", self.max_steps, 9)


@dataclass
class PublishedSettings:
    path: str | None = None


@dataclass
class SystemPromptSettings:
    enabled: bool = False
    path: str | None = None
    reflector: Any = field(default=None, repr=False)
    reflector_max_tokens: int = 4096
    source: str | None = None
    candidates: int = 10
    steps: int = 20
    minibatch: int = 20
    dev_split: str | None = None
    dev_path: str | None = None
    dev_limit: int | None = None
    validation: int = 200
    feedback: str | None = "reason"
    seed: int = 0

    def __post_init__(self) -> None:
        for key in ("candidates", "steps", "minibatch", "dev_limit", "validation"):
            at_least(f"system_prompts.{key}", getattr(self, key), 1)
        at_least("system_prompts.reflector_max_tokens", self.reflector_max_tokens, 1)
        at_least("system_prompts.seed", self.seed, 0)


@dataclass
class Settings:
    command: str = "run"
    models: list[Any] = field(
        default_factory=lambda: [
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "HuggingFaceTB/SmolLM2-360M-Instruct",
        ],
        repr=False,
    )
    target: str | None = None
    tasks: list[str] = field(default_factory=list)
    analyses: list[str] = field(default_factory=lambda: ["heatmaps", "cross", "baselines"])
    signals: list[Any] = field(default_factory=list)
    store: str = "outputs/store"
    out: str | None = None
    dtype: str | None = None
    task: TaskSettings = field(default_factory=TaskSettings)
    ablation: AblationSettings = field(default_factory=AblationSettings)
    api: ApiSettings = field(default_factory=ApiSettings)
    budget: BudgetSettings = field(default_factory=BudgetSettings)
    audit: AuditSettings = field(default_factory=AuditSettings)
    stand_in: StandInSettings = field(default_factory=StandInSettings)
    bootstrap: BootstrapSettings = field(default_factory=BootstrapSettings)
    integrated: IntegratedSettings = field(default_factory=IntegratedSettings)
    published: PublishedSettings = field(default_factory=PublishedSettings)
    system_prompts: SystemPromptSettings = field(default_factory=SystemPromptSettings)
    mesh: MeshSettings = field(default_factory=MeshSettings)
    distributed: DistributedSettings = field(default_factory=DistributedSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    bench: BenchSettings = field(default_factory=BenchSettings)

    def __post_init__(self) -> None:
        commands = ("run", "check", "compare", "apply", "bench", "convert", "export")
        one_of("command", self.command, *commands)
        one_of("dtype", self.dtype, "auto", "float32", "bfloat16")
