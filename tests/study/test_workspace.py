"""What a run's settings say of its models."""

from jaxfid.config.settings import Settings
from jaxfid.core import ModelInfo
from jaxfid.study.workspace import Workspace


def test_a_family_comes_from_the_user_a_preset_or_the_architecture(tmp_path):
    def weights(architecture, size):
        return ModelInfo("as stored", True, size, details={"architecture": architecture})

    served = ModelInfo("as stored", False)
    cases = [
        ("openai-community/gpt2", weights("gpt2", 124), "gpt2"),
        ("runs/step-1000", weights("gpt2", 124), "gpt2"),
        ("openai:gpt-4o", served, "gpt"),
        ("openai:gpt-of-my-own", served, "gpt-of-my-own"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", weights("llama", 135), "smollm"),
        ("runs/tuned", weights("llama", 135), "smollm"),
        ("runs/qwen-by-name", weights("llama", 999), "llama"),
        ("runs/other", weights("qwen2", 500), "qwen"),
        ("runs/experts", weights("qwen3_5_moe", 501), "qwen"),
        ("runs/gemma", weights("gemma4", 502), "gemma"),
        ("runs/olmo", weights("olmo3", 503), "olmo"),
        ("runs/phi", weights("phi3", 504), "phi"),
        ("runs/smol", weights("smollm3", 505), "smollm"),
        ("runs/mini", weights("ministral3", 506), "mistral"),
        ("runs/oss", weights("gpt_oss", 507), "gpt-oss"),
        ("runs/neox", weights("gpt_neox", 508), "pythia"),
        ("hf:runs/unknown", weights("starcoder2", 509), "starcoder2"),
        ({"id": "runs/named", "family": "mine"}, weights("mistral", 7), "mine"),
    ]
    workspace = Workspace(Settings(store=str(tmp_path)), models=[entry for entry, _, _ in cases])
    infos = dict(zip(workspace.names, (info for _, info, _ in cases), strict=True))
    found = [info.family for info in workspace.restated(infos).values()]
    assert found == [family for _, _, family in cases]


def test_a_copy_of_scored_weights_goes_by_its_own_path(tmp_path):
    stored = ModelInfo("first", True, 7, details={"id": "runs/first", "adapter": "runs/first"})
    models = ["runs/copy", {"id": "own/base", "adapter": "runs/other"}]
    workspace = Workspace(Settings(store=str(tmp_path)), models=models)
    infos = workspace.restated(dict.fromkeys(workspace.names, stored)).values()
    assert [(one.details["id"], one.details["adapter"]) for one in infos] == [
        ("runs/copy", "runs/copy"),
        ("own/base", "runs/other"),
    ]
