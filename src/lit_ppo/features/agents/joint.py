"""The joint observation and action of the Gymnasium env that wraps a PettingZoo env.

The action is a Dict by agent. The observation is a Dict of these, where [n] follows the order of the agents:

    @agents      a Dict by agent. One that is absent has a blank observation
    @state       what `state()` gave, if a central critic needs it and the env has it
    @active      [n]: who acts now
    @first       [n]: for whom this is the first step since it joined
    @reward      [n]: the previous step's reward
    @terminated  [n]: who terminated at the previous step
    @truncated   [n]: who was truncated at the previous step. Its observation is then its final one
    @turn        only in a turn-based game: the index of the one player who acts now

So the vector envs, the roller and the checkpoint need to know nothing of agents.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete

from lit_ppo import BadInput
from lit_ppo.toolkit import KEY, METHOD, Arrays, Layout, MaskLayout, MaskSource, Spec, shape_of

Key = TypeVar("Key", bound=Hashable)  # what an env calls an agent
Value = TypeVar("Value")

AGENTS, STATE, ACTIVE, FIRST = "@agents", "@state", "@active", "@first"
REWARD, TERMINATED, TRUNCATED = "@reward", "@terminated", "@truncated"
TURN = "@turn"
FLAGS = {"active": ACTIVE, "first": FIRST, "terminated": TERMINATED, "truncated": TRUNCATED}
RETURNS = "lit_ppo/returns"  # the key of the agents' returns in an episode's last info


def joint_spec(agents: Mapping[str, Spec], state: Space | None, is_turn_based: bool = False) -> Spec:
    flags = {name: Box(0, 1, (len(agents),), np.bool_) for name in FLAGS.values()}  # type: ignore[arg-type]
    # Lists of pairs, since Gymnasium would sort a dict.
    seen = Dict([(agent, spec.observation) for agent, spec in agents.items()])
    entries: dict[str, Space] = {AGENTS: seen, REWARD: Box(-np.inf, np.inf, (len(agents),)), **flags}
    if is_turn_based:
        entries[TURN] = Discrete(len(agents))
    actions = Dict([(agent, spec.action) for agent, spec in agents.items()])
    return Spec(Dict(entries | ({} if state is None else {STATE: state})), actions)


def entries_of(space: Space) -> dict[str, Space]:
    return dict(space.spaces) if isinstance(space, Dict) else {}


def agent_specs(joint: Spec) -> dict[str, Spec]:
    seen = entries_of(entries_of(joint.observation)[AGENTS])
    return {agent: Spec(seen[agent], action) for agent, action in entries_of(joint.action).items()}


class JointObservations:
    """Turns PettingZoo's dicts, keyed by each agent's name as text, into one observation and one mask."""

    def __init__(self, joint: Spec, mask_source: MaskSource | None = None) -> None:
        specs = agent_specs(joint)
        entries = entries_of(joint.observation)
        self.agents = list(specs)
        self._is_turn_based = TURN in entries
        self.masks = {agent: MaskLayout(spec.action, mask_source) for agent, spec in specs.items()}
        self._nobody = np.zeros(len(specs), bool)
        self._all_legal = {agent: np.ones(layout.size, bool) for agent, layout in self.masks.items()}
        self._blanks = {agent: _blank(Layout(spec.observation, "obs")) for agent, spec in specs.items()}
        self.blank_state = _blank(Layout(entries[STATE], "obs")) if STATE in entries else None

    def observation(self, seen: Mapping[str, Any], rewards: Mapping[str, float], **flags: set[str]) -> dict[str, Any]:
        """Return the joint observation without the state. `flags` says which agents are `active`, `first` and so on."""
        joint: dict[str, Any] = {AGENTS: self._blanks | dict(seen)}
        joint[REWARD] = np.array([rewards.get(agent, 0.0) for agent in self.agents], np.float32)
        for name, path in FLAGS.items():
            agents = flags.get(name)
            joint[path] = np.array([agent in agents for agent in self.agents]) if agents else self._nobody
        if self._is_turn_based:
            joint[TURN] = joint[ACTIVE].argmax()
        return joint

    def agent_masks(
        self, seen: Mapping[str, Any], infos: Mapping[str, Any], agents: Iterable[str], from_method: Any = None
    ) -> Arrays:
        """Return the mask of each of `agents` that has one. `from_method` is what `action_masks()` gave."""
        given = {} if from_method is None else as_infos(from_method)
        found = {}
        for agent in sorted(agents):  # so that an error always names the same one
            try:
                found[agent] = self.masks[agent].find(seen[agent], infos.get(agent), given.get(agent, {}).get(KEY))
            except BadInput as error:
                raise BadInput(f"For the agent {agent!r}: {error}") from error
        return {agent: mask for agent, mask in found.items() if mask is not None}

    def joint_mask(self, masks: Arrays) -> np.ndarray | None:
        """Join the agents' masks. An agent that has none may choose anything."""
        return np.concatenate(list((self._all_legal | masks).values())) if masks else None


def by_name(values: Mapping[Key, Value]) -> dict[str, Value]:
    return {str(agent): value for agent, value in values.items()}


def as_infos(masks: Any) -> dict[str, Any]:
    """Turn what `action_masks()` gives into an info for each agent."""
    if not isinstance(masks, Mapping):
        raise BadInput(f"With several agents, {METHOD}() must give a dict by agent, not a {type(masks).__name__}.")
    return {name: {KEY: mask} for name, mask in by_name(masks).items()}


def _blank(layout: Layout) -> Any:
    leaves = layout.leaves.items()
    return layout.unflatten({name: np.zeros(shape_of(leaf)) + getattr(leaf, "start", 0) for name, leaf in leaves})
