"""A trained policy that acts in one env, one step at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from lit_ppo.envs.arrays import is_finite
from lit_ppo.envs.padding import padder
from lit_ppo.envs.spaces.layout import Layout
from lit_ppo.envs.spaces.masks import MASK_KEY, MASK_METHOD, MaskLayout
from lit_ppo.networks.policy import Policy
from lit_ppo.support.errors import BadInput
from lit_ppo.types import Step, Tensors


class LastAct(NamedTuple):
    given: Any  # the observation, as the caller gave it
    step: Step
    memory: Tensor | None  # from before it


class Agent:
    """Acts in one env, through the same `act` as training and evaluation.

    Attributes:
        policy: The frozen networks, with the methods that a plug-in's `self.policy` has.
    """

    def __init__(self, policy: Policy, env: gym.Env | None = None) -> None:
        self.policy = policy.eval().requires_grad_(False)
        self._actions = Layout(policy.spec.env_spec.action, "action")
        # A caller's mask may be narrower than the env's, so those need not agree here.
        self._masks = MaskLayout(policy.masks.space, policy.env_notes.mask_source or "method")
        self._expects_masks = any(team.saw_masks for team in policy.actor_critics.values())
        # The env is asked for each step's mask.
        self._env = env if isinstance(env, gym.Env) and env.has_wrapper_attr(MASK_METHOD) else None
        self._actor_layout, self._critic_layout = layouts = self._layouts()
        self._pads = [pad for layout in layouts if layout is not None and (pad := padder(layout.space))]
        self._first, self._not_first, self._active = torch.tensor([True]), torch.tensor([False]), torch.tensor([True])
        self.reset()

    def reset(self) -> None:
        """Clear the memory. Call it at the start of each episode."""
        self._memory = self.policy.blank_memory(1)
        self._last: LastAct | None = None
        self._values_first = False  # whether the caller asks for a step's value before its action
        self._critic_missed_a_step = False

    def act(self, observation: Any, info: Mapping[str, Any] | None = None, deterministic: bool | None = None) -> Any:
        """Return an action for `env.step`: the likeliest, or one sampled with torch's global generator.

        By default it acts as it did in its run's evaluations. The action mask is read from `info` or the observation,
        or else from the `action_masks()` of the env that `load_agent` was given. Entries that only the critic sees may
        be left out.
        """
        prefers_info = MASK_KEY in (info or {}) and self.policy.env_notes.mask_source != "method"
        method = None if self._env is None or prefers_info else self._env.get_wrapper_attr(MASK_METHOD)
        mask = self._masks.find(observation, info, method() if callable(method) else method)
        return self._act(observation, observation, info, mask, deterministic)

    def value(self, observation: Any) -> float:
        """Return the critic's estimate of the discounted return, in raw reward units. It leaves the memory alone.

        It may be called before or after `act`. If it is given the same, unchanged object that `act` last got, it uses
        the memory from before that action.
        """
        return self._value(observation, self._step(observation)).item()

    def _layouts(self) -> tuple[Layout, Layout | None]:
        """Return the layouts of the actor's inputs, and of the inputs that only the critic has."""
        spec = self.policy.spec.env_spec
        return Layout(spec.observation, "obs"), None if spec.state is None else Layout(spec.state, "obs")

    def _act(
        self,
        given: Any,
        observation: Any,
        info: Mapping[str, Any] | None,
        mask: np.ndarray | None,
        deterministic: bool | None,
    ) -> Any:
        is_left_out_by_the_env = info is not None and self.policy.env_notes.is_mask_optional
        if mask is None and self._expects_masks and not is_left_out_by_the_env:
            raise BadInput(
                "This policy was trained with action masks, and would act illegally without one. Pass the env's info, "
                'or {"action_mask": env.action_masks()}.'
            )
        if mask is not None and (empty := self._masks.find_empty_mask(mask[None])):
            raise BadInput(f"The action mask leaves no legal choice for {empty[1]!r}.")
        if deterministic is None:
            deterministic = self.policy.rules.deterministic
        step = self._step(observation, mask)
        noise = None if deterministic else self.policy.noise((1,), torch.default_generator)
        self._last = LastAct(given, step, self._memory)
        if self._memory is not None and self._missing(step):
            self._critic_missed_a_step = True
        action, self._memory, _ = self.policy.act(step, self._memory, noise)
        return self._actions.unflatten({name: part.numpy()[0] for name, part in action.items()})

    def _value(self, given: Any, step: Step) -> Tensor:
        if missing := self._missing(step):
            raise BadInput(f"The value needs all that the critic sees: {', '.join(dict.fromkeys(missing))}.")
        if self._critic_missed_a_step:
            raise BadInput(
                "The critic has memory, so to get a value, each `act` of the episode needs all of the critic's inputs."
            )
        last = self._last
        if last is not None and self._is_same(given, last.given) and self._is_unchanged(step, last.step):
            return self.policy.raw_value(last.step._replace(obs=step.obs | last.step.obs), last.memory)
        self._values_first = True
        return self.policy.raw_value(step, self._memory)

    def _is_same(self, given: Any, last: Any) -> bool:
        """Equal observations may be two steps, as in a corridor. Python shares small ints, so there the order tells."""
        return given is last and not (self._values_first and isinstance(given, int))

    def _is_unchanged(self, step: Step, last: Step) -> bool:
        """An env may write each observation into one buffer."""
        return all(torch.equal(part, step.obs[name]) for name, part in last.obs.items())

    def _missing(self, step: Step) -> list[str]:
        """Name the critic's inputs that the step lacks."""
        return [name for name in (self._critic_layout.leaves if self._critic_layout else ()) if name not in step.obs]

    def _step(self, observation: Any, mask: np.ndarray | None = None) -> Step:
        for pad in self._pads:
            observation = pad(observation)
        obs = _tensors(self._actor_layout, observation)
        if self._critic_layout is not None and self._critic_layout.is_in(observation):
            obs |= _tensors(self._critic_layout, observation)
        first = self._first if self._last is None else self._not_first
        return Step(obs, first, self._active, None if mask is None else torch.from_numpy(mask[None]))


def _tensors(layout: Layout, observation: Any) -> Tensors:
    obs = {name: part[None].copy() for name, part in layout.flatten_one(observation).items()}
    if layout.ranges and (problem := layout.find_out_of_range(obs)):
        raise BadInput(f"The observation {problem[1]}.")
    tensors = {}
    for name, part in obs.items():
        if not is_finite(part):
            raise BadInput(f"The observation {name!r} holds NaN or inf.")
        tensors[name] = torch.from_numpy(part)
    return tensors
