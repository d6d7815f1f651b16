"""Write a checkpoint's greedy policy as ONNX: raw observations in, and actions for the env out.

With several teams there is a file for each, such as policy_speaker.onnx. It needs the onnx extra.
"""

import re
from pathlib import Path

from lit_ppo.cli.options import Options
from lit_ppo.runtime.storage.files import write_atomically
from lit_ppo.support.imports import require


def export(arguments: list[str]) -> int:
    parser = Options("export", __doc__)
    parser.add_checkpoint()
    parser.add_output("--output", ".onnx", "(default: policy.onnx)", default="policy.onnx")
    options, _ = parser.read(arguments)

    require("onnx", "onnx", "onnxscript", "onnxruntime")

    from lit_ppo.agent import load_policy
    from lit_ppo.tools.export import describe, to_onnx

    models = to_onnx(load_policy(options.ckpt_path.expanduser(), imports=True)[0])
    for (team, model), path in zip(models.items(), _paths(options.output, list(models)), strict=True):
        write_atomically(path, model.SerializeToString())
        print(f"Wrote {path}, for {team}" if team else f"Wrote {path}", describe(model), sep="\n")
    return 0


def _paths(output: Path, teams: list[str]) -> list[Path]:
    if len(teams) == 1:
        return [output]
    names = [re.sub(r"[^\w-]", "_", team) for team in teams]
    if len({name.lower() for name in names}) < len(names):
        names = [f"{name}_{index}" for index, name in enumerate(names)]
    return [output.with_stem(f"{output.stem}_{name}") for name in names]
