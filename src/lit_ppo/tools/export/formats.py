"""Tracing an `ExportedActor` as ONNX, as a `torch.export` program, or as TorchScript."""

import io
import json
import zipfile
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_ppo.tools.export.actor import ExportedActor, Run
from lit_ppo.types import Tensors

EXAMPLES = 3  # the size of the traced batch, since torch would take a size of 1 as fixed

Agents = Sequence[str] | None  # of a team, in the order of their `agent_id`


class Graph(NamedTuple):
    content: bytes  # of the file
    run: Run  # runs it as its users will


def to_onnx(actor: ExportedActor, agents: Agents) -> Graph:
    import onnxruntime

    example = list(actor.example(EXAMPLES).values())
    heads = list(actor.policy.heads) if actor.samples else []
    program = torch.onnx.export(
        actor,
        (example,),
        input_names=actor.input_names,
        output_names=[*actor.output_names, *(f"noise/{name}" for name in heads)],
        dynamic_shapes=([{0: "batch"}] * len(example),),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    for part in (*model.graph.node, *model.graph.value_info, *model.graph.input, *model.graph.output, model.graph):
        part.ClearField("metadata_props")  # stack traces, with the paths of this machine
    if agents:
        model.metadata_props.add(key="agents", value=json.dumps(agents))
    # Its generator is not torch's, so the graph that is checked also gives the noise that it drew.
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    count = len(actor.output_names)
    del model.graph.output[count:]

    def run(inputs: Tensors) -> tuple[Sequence[Tensor], Tensors | None]:
        found = [*map(torch.from_numpy, session.run(None, {name: part.numpy() for name, part in inputs.items()}))]
        return found[:count], dict(zip(heads, found[count:], strict=True)) or None

    return Graph(model.SerializeToString(), run)


def to_pt2(actor: ExportedActor, agents: Agents) -> Graph:
    example = tuple(actor.example(EXAMPLES).values())
    batch = torch.export.Dim("batch", min=1)
    program = torch.export.export(Positional(actor), example, dynamic_shapes=(({0: batch},) * len(example),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has the paths of this machine
    torch.export.save(program, file := io.BytesIO(), extra_files=_names(actor, agents))
    content = file.getvalue()
    return Graph(content, _runner(torch.export.load(io.BytesIO(content)).module(), actor))


def to_torchscript(actor: ExportedActor, agents: Agents) -> Graph:
    example = tuple(actor.example(EXAMPLES).values())
    traced = torch.jit.freeze(torch.jit.trace(Positional(actor).eval(), example, check_trace=False))
    torch.jit.save(traced, saved := io.BytesIO(), _extra_files=_names(actor, agents))
    with zipfile.ZipFile(saved) as whole, zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):  # those have the paths of this machine
                archive.writestr(zipfile.ZipInfo(name), whole.read(name))
    content = file.getvalue()
    return Graph(content, _runner(torch.jit.load(io.BytesIO(content)), actor))


FORMATS: dict[str, Callable[[ExportedActor, Agents], Graph]] = {
    "onnx": to_onnx,
    "pt2": to_pt2,
    "torchscript": to_torchscript,
}


class Positional(nn.Module):
    """Takes the inputs as arguments, and returns a tuple, or a lone output by itself."""

    def __init__(self, actor: ExportedActor) -> None:
        super().__init__()
        self.actor = actor

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = self.actor(list(inputs))[: len(self.actor.output_names)]
        return outputs[0] if len(outputs) == 1 else outputs


def _names(actor: ExportedActor, agents: Agents) -> dict[str, str]:
    """Return what an ONNX graph says of itself, as a file to put in the archive."""
    return {"names.json": json.dumps({"inputs": actor.input_names, "outputs": actor.output_names, "agents": agents})}


def _runner(module: Callable[..., Tensor | tuple[Tensor, ...]], actor: ExportedActor) -> Run:
    def run(inputs: Tensors) -> tuple[Sequence[Tensor], Tensors | None]:
        with torch.random.fork_rng(devices=[]):  # so that the graph then draws the same
            noise = actor.noise(len(next(iter(inputs.values()))))
        outputs = module(*inputs.values())
        return [outputs] if isinstance(outputs, Tensor) else outputs, noise

    return run
