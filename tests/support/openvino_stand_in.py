"""Runs a script as OpenVINO's Python would, with transformers behind as much of the API as it uses.

The first argument is a file that gets a line of JSON for each call.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace


def note(*call):
    with Path(calls).open("a") as sink:
        print(json.dumps(call), file=sink)


def main_export(checkpoint, output, task, ov_config):
    note("export", task)
    output.mkdir()
    for file in filter(Path.is_file, Path(checkpoint).iterdir()):
        shutil.copy(file, output)


class ContinuousBatchingPipeline:
    def __init__(self, folder, scheduler, device, properties):
        import transformers

        note("pipeline", vars(scheduler) | properties)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()

    def generate(self, tensors, configs):
        import torch

        assert len(configs) == len(tensors) and all(one.logprobs == 1 for one in configs)
        note("generate", len(tensors))
        print("Chatter, which must not get between the answers.")
        logits = (self.model(torch.tensor(one)).logits[0, -1] for one in tensors)
        return [SimpleNamespace(m_scores=[one.log_softmax(0).max().item()]) for one in logits]


if __name__ == "__main__":
    _, calls, *sys.argv = sys.argv
    sys.path[0] = str(Path(sys.argv[0]).parent)
    sys.modules |= {
        "jaxfid": None,
        "optimum.exporters.openvino": SimpleNamespace(main_export=main_export),
        "optimum.intel": SimpleNamespace(OVConfig=dict),
        "openvino": SimpleNamespace(Tensor=lambda array: array),
        "openvino_genai": SimpleNamespace(
            ContinuousBatchingPipeline=ContinuousBatchingPipeline,
            SchedulerConfig=SimpleNamespace,
            GenerationConfig=SimpleNamespace,
        ),
    }
    runpy.run_path(sys.argv[0], run_name="__main__")
