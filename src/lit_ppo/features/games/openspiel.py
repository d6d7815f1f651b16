"""An OpenSpiel game as a PettingZoo `AECEnv`. Chance nodes are drawn inside it, so only the players' moves show."""

from functools import cache
from typing import Any

import numpy as np
import pyspiel
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv

from lit_ppo import BadInput
from lit_ppo.toolkit import MASK_KEY, suggestion

Kind = pyspiel.GameType
SEEDS = 2**30  # a game's seed is a C int


class OpenSpielEnv(AECEnv):
    """Its players are `player_0`, `player_1` and so on, and the legal moves are in `info["action_mask"]`.

    With hidden information a player sees its information state, which recalls all that it has seen. Otherwise, or if
    the game has no such tensor, it sees the game's observation tensor.
    """

    metadata: dict[str, object] = {"name": "openspiel", "render_modes": ["ansi"]}  # noqa: RUF012 (as PettingZoo has it)

    def __init__(self, name: str, /, render_mode: str = "ansi", **parameters: Any) -> None:
        super().__init__()
        if render_mode != "ansi":
            raise BadInput("OpenSpiel's games render only as text, so they have no video.")
        self._parameters = pyspiel.game_parameters_from_string(name) | parameters
        self.game = game = _load(self._parameters)
        kind = game.get_type()
        self._draws_its_own_chance = kind.chance_mode == Kind.ChanceMode.SAMPLED_STOCHASTIC
        if self._draws_its_own_chance and _reseeded(self._parameters, 1) == self._parameters:
            raise BadInput(f"{name} draws its own chance events and takes no seed, so all envs would draw the same.")
        if not (kind.provides_information_state_tensor or kind.provides_observation_tensor):
            raise BadInput(f"OpenSpiel has no tensor of what the players of {name} see.")
        is_hidden = kind.information == Kind.Information.IMPERFECT_INFORMATION
        self.metadata = self.metadata | {"perfect_information": not is_hidden}
        self._recalls = kind.provides_information_state_tensor and (is_hidden or not kind.provides_observation_tensor)
        shape = game.information_state_tensor_shape() if self._recalls else game.observation_tensor_shape()
        self._observations = Box(-np.inf, np.inf, tuple(shape))
        self._actions = Discrete(game.num_distinct_actions())
        self.possible_agents = [f"player_{index}" for index in range(game.num_players())]
        self.np_random = np.random.default_rng()

    def observation_space(self, agent: str) -> Box:
        return self._observations

    def action_space(self, agent: str) -> Discrete:
        return self._actions

    def reset(self, seed: int | None = None, options: dict | None = None) -> None:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        if self._draws_its_own_chance:  # from a generator that only loading the game can seed
            self.game = _load(_reseeded(self._parameters, int(self.np_random.integers(SEEDS))))
        self.game_state = self.game.new_initial_state()
        self.agents = list(self.possible_agents)
        self.agent_selection = self.agents[0]
        self.truncations = dict.fromkeys(self.agents, False)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self._paid = [0.0] * len(self.agents)
        self._go_to_next_turn()

    def step(self, action: int) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.game_state.apply_action_with_legality_check(int(action))
        self._cumulative_rewards[self.agent_selection] = 0.0
        self._go_to_next_turn()
        # Use the change in the returns, since `rewards()` would miss rewards between chance nodes.
        before, self._paid = self._paid, self.game_state.returns()
        self.rewards = {agent: now - then for agent, now, then in zip(self.agents, self._paid, before, strict=True)}
        self._accumulate_rewards()

    def observe(self, agent: str) -> np.ndarray:
        tensor = self.game_state.information_state_tensor if self._recalls else self.game_state.observation_tensor
        return np.array(tensor(self.possible_agents.index(agent)), np.float32).reshape(self._observations.shape)

    def render(self) -> str:
        """Describe the game as the selected player knows it."""
        kind = self.game.get_type()
        player = self.possible_agents.index(self.agent_selection)
        if kind.information == Kind.Information.PERFECT_INFORMATION:
            return str(self.game_state)
        recalls = kind.provides_information_state_string
        return (self.game_state.information_state_string if recalls else self.game_state.observation_string)(player)

    def close(self) -> None:
        """There is nothing to free."""

    def _go_to_next_turn(self) -> None:
        state = self.game_state
        while state.is_chance_node():
            state.apply_action(pyspiel.sample_action(state.chance_outcomes(), self.np_random.random())[0])
        self.terminations = dict.fromkeys(self.agents, is_over := state.is_terminal())
        self.infos = {agent: {MASK_KEY: np.zeros(self._actions.n, np.int8)} for agent in self.agents}
        if not is_over:
            self.agent_selection = self.possible_agents[state.current_player()]
            self.infos[self.agent_selection][MASK_KEY][state.legal_actions()] = 1


def _reseeded(parameters: dict[str, Any], offset: int) -> dict[str, Any]:
    """Add `offset` to the seed of the game that samples. It may be inside another, as in `misere(game=...)`."""
    inner = {key: _reseeded(game, offset) for key, game in parameters.items() if isinstance(game, dict)}
    kind = _kinds().get(parameters.get("name", ""))
    if inner or kind is None or kind.chance_mode != Kind.ChanceMode.SAMPLED_STOCHASTIC:
        return parameters | inner
    keys = {"rng_seed", "seed"} & kind.parameter_specification.keys()
    return parameters | {key: (parameters.get(key, 0) + offset) % SEEDS for key in keys}


@cache
def _kinds() -> dict[str, pyspiel.GameType]:
    return {kind.short_name: kind for kind in pyspiel.registered_games()}


def _load(parameters: dict[str, Any]) -> pyspiel.Game:
    parameters = dict(parameters)
    if (short := parameters.pop("name")) not in (names := pyspiel.registered_names()):
        raise BadInput(f"OpenSpiel has no such game.{suggestion(short, names)}")
    game = pyspiel.load_game(short, parameters)
    if game.get_type().dynamics == Kind.Dynamics.MEAN_FIELD:
        raise BadInput("Mean-field games are not supported.")
    return pyspiel.convert_to_turn_based(game) if game.get_type().dynamics == Kind.Dynamics.SIMULTANEOUS else game
