"""A trained policy on its own, with no env, Trainer or config."""

import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_ppo.batch import Step, Tensors
from lit_ppo.errors import BadInput, suggestion
from lit_ppo.joint import AGENTS, STATE, Joiner, as_infos, by_name
from lit_ppo.masks import KEY
from lit_ppo.networks.policy import Policy, from_blueprint, spaces_of, teams_of
from lit_ppo.networks.teams import Teams
from lit_ppo.spaces import Layout
from lit_ppo.storage.checkpoints import policy_weights, read_checkpoint


class Agent:
    """Acts in one env, through the same `act` as training and evaluation."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy.eval().requires_grad_(False)
        self._actions = Layout(spaces_of(policy).action, "action")
        self._expects_masks = any(team.saw_masks for team in teams_of(policy).values())
        self._seen, self._hidden = self._layouts()
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode. It clears the memory."""
        self._memory = self._policy.blank_memory(1)
        self._last: tuple[Any, Step, Tensor | None] | None = None  # what `act` last got, and the memory before it
        self._values_first = False  # whether the caller asks for a step's value before its action
        self._critic_missed_a_step = False

    def act(self, observation: Any, info: Mapping[str, Any] | None = None, deterministic: bool = True) -> Any:
        """An action for `env.step`: the likeliest, or one sampled with torch's global generator.

        The action mask is read from `info` or the observation. For an env with an `action_masks()` method, pass
        `{"action_mask": env.action_masks()}` as `info`. Entries that only the critic sees may be left out.
        """
        mask = self._policy.masks.find(observation, info)
        return self._act(observation, observation, mask, deterministic)

    def value(self, observation: Any) -> float:
        """The critic's estimate of the discounted return, in raw reward units. It leaves the memory alone.

        It may be called before or after `act`: the object that `act` last got, unchanged, is still that step.
        """
        step = self._step(observation)
        # Python shares small ints, so there the same object may well be a new step.
        is_last = (
            self._last and self._last[0] is observation and not (self._values_first and isinstance(observation, int))
        )
        return self._value(step, bool(is_last), list(step.obs)).item()

    def _layouts(self) -> tuple[Layout, Layout | None]:
        """Of what the actor needs, and of what only the critic does."""
        spec = spaces_of(self._policy)
        return Layout(spec.observation, "obs"), None if spec.state is None else Layout(spec.state, "obs")

    def _act(self, given: Any, observation: Any, mask: np.ndarray | None, deterministic: bool) -> Any:
        step = self._step(observation)._replace(action_mask=self._checked(mask))
        noise: Any = None if deterministic else self._policy.noise((1,), torch.default_generator)
        self._last = (given, step, self._memory)
        self._critic_missed_a_step |= self._memory is not None and bool(self._lacking(step))
        action, self._memory, _ = self._policy.act(step, self._memory, noise)
        return self._actions.unflatten({name: part[0].numpy() for name, part in action.items()})

    def _value(self, step: Step, is_same_object: bool, compared: list[str]) -> Tensor:
        if lacking := self._lacking(step):
            names = (
                "state=env.state()" if name.startswith(STATE) else name.removeprefix(f"{AGENTS}/") for name in lacking
            )
            raise BadInput(f"The value needs all that the critic sees: {', '.join(dict.fromkeys(names))}.")
        if self._critic_missed_a_step:
            raise BadInput("The critic has memory, so for a value, each `act` of the episode needs all that it sees.")
        if is_same_object and self._last:
            _, last, memory = self._last
            if all(torch.equal(part, step.obs[name]) for name, part in last.obs.items() if name in compared):
                return self._policy.raw_value(last._replace(obs=step.obs | last.obs), memory)
        self._values_first = True
        return self._policy.raw_value(step, self._memory)

    def _lacking(self, step: Step) -> list[str]:
        return [name for name in (self._hidden.leaves if self._hidden else ()) if name not in step.obs]

    def _step(self, observation: Any) -> Step:
        obs = _tensors(self._seen, observation)
        if self._hidden is not None and self._hidden.is_in(observation):
            obs |= _tensors(self._hidden, observation)
        return Step(obs, first=torch.tensor([self._last is None]), active=torch.tensor([True]))

    def _checked(self, mask: np.ndarray | None) -> Tensor | None:
        if mask is None:
            if self._expects_masks:
                warnings.warn(
                    "This policy was trained with action masks but was given none, so it may act illegally. Pass the "
                    'env\'s info, or {"action_mask": env.action_masks()}.',
                    stacklevel=4,
                )
            self._expects_masks = False  # once is enough
            return None
        if dead_end := self._policy.masks.dead_end(mask[None]):
            raise BadInput(f"The action mask leaves no legal choice for {dead_end[1]!r}.")
        return torch.from_numpy(mask[None])


class Agents(Agent):
    """The same for a PettingZoo env, with dicts by agent. An agent's memory is cleared when it joins."""

    _policy: Teams

    def __init__(self, policy: Teams) -> None:
        self._joiner = Joiner(policy.spec.joint)
        super().__init__(policy)

    def reset(self) -> None:
        super().reset()
        self._acted: set[str] = set()

    def act(self, observation: Any, info: Any = None, deterministic: bool = True, state: Any = None) -> dict[Any, Any]:
        """An action for each agent in `observation`, except one whose mask allows nothing.

        An env also shows the agents that have just ended, so give only those in `env.agents`. `state` is needed only to
        keep up the memory of a critic that sees `env.state()`.
        """
        seen, infos = self._by_name(observation), by_name(info or {})
        rows = self._joiner.rows(seen, as_infos(infos[KEY]) if KEY in infos else infos, seen)
        idle = {agent for agent, row in rows.items() if not row.any()}
        mask = self._joiner.mask({agent: row for agent, row in rows.items() if agent not in idle})
        if not (active := seen.keys() - idle):
            return {}
        actions = self._act(observation, self._joined(seen, active, state), mask, deterministic)
        self._acted = active
        return {agent: actions[str(agent)] for agent in observation if str(agent) in active}

    def value(self, observation: Any, state: Any = None) -> dict[Any, float]:  # type: ignore[override]
        """For each agent in `observation`. A central critic needs `state=env.state()`, if the env has that."""
        seen = self._by_name(observation)
        step = self._step(self._joined(seen, set(seen), state))
        is_last = bool(self._last and self._last[0] is observation)
        values = self._value(step, is_last, [name for name in step.obs if name.startswith(AGENTS)])[0].tolist()
        return {agent: values[self._joiner.agents.index(str(agent))] for agent in observation if str(agent) in seen}

    def _layouts(self) -> tuple[Layout, Layout | None]:
        seen, hidden = self._policy.spec.deployed()
        return Layout(seen, "obs"), Layout(hidden, "obs") if hidden.spaces else None

    def _by_name(self, observation: Any) -> dict[str, Any]:
        if not isinstance(observation, Mapping):
            raise BadInput(
                f"This policy is for several agents: give it a dict by agent, not a {type(observation).__name__}."
            )
        known = {name: obs for name, obs in by_name(observation).items() if name in self._joiner.agents}
        # PettingZoo allows other entries, such as "common", and training ignores them. A likely typo is refused.
        for name in by_name(observation).keys() - known.keys():
            if (hint := suggestion(name, self._joiner.agents)) or not known:
                raise BadInput(f"This policy has no agent {name!r}.{hint}")
        return known

    def _joined(self, seen: dict[str, Any], active: set[str], state: Any) -> dict[str, Any]:
        joint = self._joiner.observation(seen, {}, active=active, first=active - self._acted)
        return joint if state is None else joint | {STATE: state}


def _tensors(layout: Layout, observation: Any) -> Tensors:
    obs = {name: part[None].copy() for name, part in layout.flatten_one(observation).items()}
    if stray := layout.stray(obs):
        raise BadInput(f"The observation {stray[1]}.")
    for name, part in obs.items():
        if not np.isfinite(part).all():
            raise BadInput(f"The observation {name!r} holds NaN or inf.")
    return {name: torch.from_numpy(part) for name, part in obs.items()}


def load_agent(path: str | PathLike[str], trust: bool = False) -> Agent:
    """Load a checkpoint's policy onto the CPU.

    Args:
        path: The checkpoint.
        trust: Allow code that the checkpoint holds or names to run. Without it, such a checkpoint is refused.
    """
    policy, _ = load_policy(Path(path), imports=trust, unpickles=trust)
    return Agents(policy) if isinstance(policy, Teams) else Agent(policy)


def load_policy(path: Path, imports: bool, unpickles: bool = False) -> tuple[Policy, dict[str, Any]]:
    """The frozen policy, and the checkpoint's small entries. The flags say what code of the checkpoint's may run."""
    checkpoint = read_checkpoint(path, unpickles, policy_only=True)
    if (encoder := checkpoint["policy"]["network"].get("encoder")) and not imports:
        name = encoder.get("class_path") if isinstance(encoder, dict) else encoder
        raise BadInput(
            f"{path} has the custom encoder {name}, and importing that runs its code. If you trust the file, "
            "load_agent(path, trust=True) opens it."
        )
    policy = from_blueprint(checkpoint["policy"])
    policy.load_state_dict(policy_weights(checkpoint))
    return policy.eval().requires_grad_(False), checkpoint
