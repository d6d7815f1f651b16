"""A policy as ONNX. The graph is traced through the same `act` as training, so masks and normalisers are inside."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Tuple
from torch import Tensor, nn
from torch.distributions import Distribution

from lit_ppo.agent import custom_parts
from lit_ppo.core.masks import KEY
from lit_ppo.core.spaces import AGENT_ID, Layout
from lit_ppo.core.types import Step, Tensors
from lit_ppo.envs.wrapper_state import changing_observations
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.inputs import Standardized, Stretched
from lit_ppo.networks.policy import Policy
from lit_ppo.support.errors import BadInput, one_line

EXAMPLES = 3  # the size of the traced batch, since torch would take a size of 1 as fixed
MEMORY, NEXT_MEMORY, AGENT = "memory", "next_memory", "agent_id"


class ExportedActor(nn.Module):
    """One team's actor, from named tensors to named tensors, each [batch, ...]."""

    def __init__(self, policy: ActorCritic) -> None:
        super().__init__()
        self.policy = deepcopy(policy)
        self.observations, self.actions = Layout(policy.spec.observation, "obs"), Layout(policy.spec.action, "action")
        self.obs_names = {path: _onnx_name(self.observations, path) for path in self.observations.leaves}
        self.output_names = [_onnx_name(self.actions, path) for path in self.actions.leaves]
        if policy.memory_shape:
            self.output_names.append(NEXT_MEMORY)
        self.mask_name = KEY if policy.saw_masks else None
        if (entry := self.observations.leaves.get(KEY)) is not None and entry.shape == (policy.masks.size,):
            self.mask_name = self.obs_names[KEY]  # the observation holds it already
        self.input_names = list(self.example(1))

    def example(self, batch: int) -> Tensors:
        """Return valid inputs, without drawing from any global generator."""
        generator, policy = torch.Generator().manual_seed(batch), self.policy
        inputs = {name: self._example_observation(path, batch, generator) for path, name in self.obs_names.items()}
        if policy.spec.ids:
            inputs[AGENT] = torch.arange(batch) % policy.spec.ids
        if self.mask_name == KEY:
            inputs[KEY] = torch.rand(batch, policy.masks.size, generator=generator) < 0.7
        if policy.memory_shape:
            inputs[MEMORY] = torch.rand(batch, *policy.memory_shape[1:], generator=generator)
        return inputs

    def _example_observation(self, path: str, batch: int, generator: torch.Generator) -> Tensor:
        """Draw one entry. A Box follows the running statistics, since uniform draws would all be clipped alike."""
        leaf, part = deepcopy(self.observations.leaves[path]), self.policy.inputs.entries[path]
        if isinstance(leaf, Box) and leaf.low.dtype.kind == "f" and not isinstance(part, Stretched):
            normal = torch.randn(batch, *leaf.shape, generator=generator)
            drawn = (part.normalizer.inverse(normal) if isinstance(part, Standardized) else normal).numpy()
            drawn = drawn.clip(leaf.low, leaf.high)
        else:
            leaf.seed(batch)
            drawn = np.array([leaf.sample() for _ in range(batch)])
        return torch.from_numpy(drawn.astype(self.observations.dtypes[path]))

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        obs = {path: inputs[name] for path, name in self.obs_names.items()}
        obs |= {AGENT_ID: inputs[AGENT]} if AGENT in inputs else {}
        mask = None if self.mask_name is None else inputs[self.mask_name].bool()
        active = torch.ones(tensors[0].shape[0], dtype=torch.bool)
        memory = inputs[MEMORY][:, None] if MEMORY in inputs else None
        first = ~active if memory is None else (memory.flatten(1) == 0).all(1)  # callers start an episode with zeros
        action, memory, _ = self.policy.act(Step(obs, first, active, mask), memory)
        dtypes = {path: torch.from_numpy(np.zeros(0, leaf.dtype)).dtype for path, leaf in self.actions.leaves.items()}
        return *(action[path].to(dtype) for path, dtype in dtypes.items()), *([] if memory is None else [memory[:, 0]])


def to_onnx(policy: Policy) -> dict[str, Any]:
    """Return an `onnx.ModelProto` for each team that acts, checked against torch under onnxruntime."""
    if names := changing_observations(policy.wrapper_states):
        warnings.warn(
            f"The ONNX file takes observations as they leave the wrapper {names}, whose state it does not hold. "
            "load_agent(path, env=env) restores that state. With model.normalize_observations in its place, the "
            "statistics are exported.",
            stacklevel=1,
        )
    models = {}
    for team, own in policy.actor_critics.items():
        if own.actor is not None:
            models[team] = model = _trace(actor := ExportedActor(own).eval())
            if team:
                model.metadata_props.add(key="agents", value=json.dumps(policy.spec.teams[team]))
            _check(model, actor)
    return models


def describe(model: Any) -> str:
    from onnx.helper import tensor_dtype_to_np_dtype

    lines = []
    for side, values in (("in", model.graph.input), ("out", model.graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            shape = ", ".join(str(dim.dim_param or dim.dim_value) for dim in tensor.shape.dim)
            lines.append(f"  {side:4}{value.name}: {tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]")
    return "\n".join(lines)


def _trace(actor: ExportedActor) -> Any:
    example = list(actor.example(EXAMPLES).values())
    names: Any = {"input_names": actor.input_names, "output_names": actor.output_names}
    shapes = ([{0: "batch"}] * len(example),)
    try:
        with _tracing():
            program = torch.onnx.export(actor, (example,), **names, dynamic_shapes=shapes, dynamo=True, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        if not (keys := " or ".join(custom_parts(vars(actor.policy.config.network)))):
            raise
        raise BadInput(f"model.network.{keys} cannot be exported ({one_line(error.__cause__ or error)}).") from error
    assert program is not None
    model: Any = program.model_proto
    for part in (*model.graph.node, *model.graph.value_info, *model.graph.input, *model.graph.output, model.graph):
        del part.metadata_props[:]  # stack traces, with the paths of this machine
    return model


def _check(model: Any, actor: ExportedActor) -> None:
    """Tracing can freeze a branch or a size of a user's encoder, so try other inputs and batch sizes."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    sizes = (1, 5) if model.graph.input[0].type.tensor_type.shape.dim[0].dim_param else ()
    agrees = bool(sizes)
    for inputs in map(actor.example, sizes):
        found = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        pairs = zip(found, actor(list(inputs.values())), strict=True)
        agrees &= all(np.allclose(ours, wanted.numpy(), rtol=1e-3, atol=1e-3) for ours, wanted in pairs)
    if not agrees:
        raise BadInput(
            "The exported graph does not act as the policy does, so nothing was written. Your own encoder, memory or "
            "head must draw no random numbers, and read its batch size as x.shape[0] rather than len(x)."
        )


def _onnx_name(layout: Layout, path: str) -> str:
    return f"{layout.root}/{path}" if isinstance(layout.space, Dict | Tuple) else layout.root


@contextmanager
def _tracing() -> Iterator[None]:
    """Turn off the distributions' checks, and hide the exporter's warnings about its internals."""
    before = logging.root.manager.disable
    Distribution.set_default_validate_args(False)  # its checks branch on data, which cannot be traced
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
        Distribution.set_default_validate_args(__debug__)
