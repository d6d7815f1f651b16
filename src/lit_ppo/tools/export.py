"""A policy as ONNX. The graph is traced through the same `act` as training, so masks and normalisers are inside."""

import json
import logging
import warnings
from collections.abc import Callable, Collection
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Tuple
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from lit_ppo.envs.spaces.layout import AGENT_ID, Layout
from lit_ppo.envs.spaces.masks import MASK_KEY
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.inputs import Standardized, Stretched
from lit_ppo.networks.policy import Policy
from lit_ppo.runs.storage.trust import untrusted
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.trees import to_serializable
from lit_ppo.types import Step, Tensors

if TYPE_CHECKING:
    from onnx import ModelProto

EXAMPLES = 3  # the size of the traced batch, since torch would take a size of 1 as fixed
GREEDY = "--deterministic true exports the greedy policy."
MEMORY, NEXT_MEMORY, AGENT = "memory", "next_memory", "agent_id"


class ExportedActor(nn.Module):
    """One team's actor, from named tensors to named tensors, each [batch, ...].

    One that samples also returns the noise that it drew, so that its actions can be checked.
    """

    def __init__(self, policy: ActorCritic, samples: bool) -> None:
        super().__init__()
        self.policy = deepcopy(policy)
        self.noise_names = [f"noise/{name}" for name in policy.heads] if samples else []
        self.observations = Layout(policy.spec.observation, "obs")
        self.actions = Layout(policy.spec.action, "action")
        self.obs_names = {path: _onnx_name(self.observations, path) for path in self.observations.leaves}
        self.output_names = [_onnx_name(self.actions, path) for path in self.actions.leaves]
        self.output_names += [NEXT_MEMORY] if policy.memory_shape else []
        self.mask_name = MASK_KEY if policy.saw_masks else None
        entry = (
            self.observations.leaves.get(MASK_KEY) if policy.env_notes.mask_source in (None, "observation") else None
        )
        if entry is not None and entry.shape == (policy.masks.size,):
            self.mask_name = self.obs_names[MASK_KEY]  # the observation holds it already
        self.input_names = list(self.example(1))

    def example(self, batch: int) -> Tensors:
        """Return valid inputs, without drawing from any global generator."""
        generator = torch.Generator().manual_seed(batch)
        inputs = {name: self._example_observation(path, batch, generator) for path, name in self.obs_names.items()}
        if self.policy.spec.ids:
            inputs[AGENT] = torch.arange(batch) % self.policy.spec.ids
        if self.mask_name == MASK_KEY:
            inputs[MASK_KEY] = torch.rand(batch, self.policy.masks.size, generator=generator) < 0.7
        if self.policy.memory_shape:
            inputs[MEMORY] = torch.rand(batch, *self.policy.memory_shape[1:], generator=generator)
        return inputs

    def _example_observation(self, path: str, batch: int, generator: torch.Generator) -> Tensor:
        """Draw one entry. A Box follows the running statistics, since uniform draws would all be clipped alike."""
        leaf = deepcopy(self.observations.leaves[path])
        part = self.policy.inputs.entries[path]
        if isinstance(leaf, Box) and leaf.low.dtype.kind == "f" and not isinstance(part, Stretched):
            normal = torch.randn(batch, *leaf.shape, generator=generator)
            scaled = part.normalizer.inverse(normal) if isinstance(part, Standardized) else normal
            drawn = scaled.numpy().clip(leaf.low, leaf.high)
        else:
            leaf.seed(batch)
            drawn = np.array([leaf.sample() for _ in range(batch)])
        return torch.from_numpy(drawn.astype(self.observations.dtypes[path]))

    def forward(self, tensors: list[Tensor], noise: Tensors | None = None) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        obs = {path: inputs[name] for path, name in self.obs_names.items()}
        obs |= {AGENT_ID: inputs[AGENT]} if AGENT in inputs else {}
        mask = None if self.mask_name is None else inputs[self.mask_name].bool()
        active = torch.ones(tensors[0].shape[0], dtype=torch.bool)
        memory = inputs[MEMORY][:, None] if MEMORY in inputs else None
        first = ~active if memory is None else (memory.flatten(1) == 0).all(1)  # callers start an episode with zeros
        if self.noise_names and noise is None:
            with _WithoutGenerator():
                noise = self.policy.noise((tensors[0].shape[0],), torch.default_generator)
        action, memory, _ = self.policy.act(Step(obs, first, active, mask), memory, noise)
        actions = [action[path].to(getattr(torch, str(leaf.dtype))) for path, leaf in self.actions.leaves.items()]
        return *actions, *([] if memory is None else [memory[:, 0]]), *(noise or {}).values()


class _WithoutGenerator(TorchFunctionMode):
    """Drops the `generator` of each draw. A graph has its own, and a draw with one cannot be traced for any size."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Collection[type], args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return function(*args, **{name: value for name, value in (kwargs or {}).items() if name != "generator"})


def to_onnx(policy: Policy) -> "dict[str, ModelProto]":
    """Return a graph for each team that acts, checked against torch under onnxruntime."""
    models = {}
    for team, actor_critic in policy.actor_critics.items():
        if actor_critic.actor is not None:
            actor = ExportedActor(actor_critic, samples=not policy.rules.deterministic).eval()
            models[team] = model = _trace(actor)
            if team:
                model.metadata_props.add(key="agents", value=json.dumps(policy.spec.teams[team]))
            _check(model, actor)
            del model.graph.output[len(actor.output_names) :]
    return models


def describe(model: "ModelProto") -> str:
    from onnx.helper import tensor_dtype_to_np_dtype

    lines = []
    for side, values in (("in", model.graph.input), ("out", model.graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            shape = ", ".join(str(dim.dim_param or dim.dim_value) for dim in tensor.shape.dim)
            lines.append(f"  {side:4}{value.name}: {tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]")
    return "\n".join(lines)


def _trace(actor: ExportedActor) -> "ModelProto":
    example = list(actor.example(EXAMPLES).values())
    log_level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # the exporter warns and logs about its internals
    Distribution.set_default_validate_args(False)  # its checks branch on data, which cannot be traced
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                actor,
                (example,),
                input_names=actor.input_names,
                output_names=actor.output_names + actor.noise_names,
                dynamic_shapes=([{0: "batch"}] * len(example),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        keys = [key for key, _ in untrusted({"model.network": to_serializable(actor.policy.config.network)})]
        if not (keys or actor.noise_names):
            raise
        what = " or ".join(keys) or "This head's sampling"
        advice = f" {GREEDY}" if actor.noise_names else ""
        raise BadInput(f"{what} cannot be exported ({one_line(error.__cause__ or error)}).{advice}") from error
    finally:
        logging.disable(log_level)
        Distribution.set_default_validate_args(__debug__)
    assert program is not None
    model = program.model_proto
    for part in (*model.graph.node, *model.graph.value_info, *model.graph.input, *model.graph.output, model.graph):
        part.ClearField("metadata_props")  # stack traces, with the paths of this machine
    return model


def _check(model: "ModelProto", actor: ExportedActor) -> None:
    """Tracing can freeze a branch or a size of a user's encoder, so try other inputs and batch sizes."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    sizes = (1, 5) if model.graph.input[0].type.tensor_type.shape.dim[0].dim_param else ()
    agrees = bool(sizes)
    for inputs in map(actor.example, sizes):
        found = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        drawn = map(torch.from_numpy, found[len(actor.output_names) :])
        noise = dict(zip(actor.policy.heads, drawn, strict=True)) if actor.noise_names else None
        pairs = zip(found, actor(list(inputs.values()), noise), strict=True)
        agrees &= all(np.allclose(ours, wanted.numpy(), rtol=1e-3, atol=1e-3) for ours, wanted in pairs)
    if not agrees:
        raise BadInput(
            "The exported graph does not act as the policy does, so nothing was written. Your own encoder, memory or "
            "head must read its batch size as x.shape[0] rather than len(x), and draw random numbers only in a head's "
            f"noise method. {GREEDY}"
        )


def _onnx_name(layout: Layout, path: str) -> str:
    return f"{layout.root}/{path}" if isinstance(layout.space, Dict | Tuple) else layout.root
