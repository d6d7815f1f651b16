"""Train competing teams and turn-based games, and judge each last policy by a script, a search or OpenSpiel."""

from functools import reduce
from itertools import product
from operator import xor

import numpy as np
import pyspiel
import torch
from open_spiel.python.algorithms import exploitability, mcts
from open_spiel.python.policy import TabularPolicy
from parts.table import interval, main, size
from parts.tag import judge_tag
from parts.training import Bench, checkpoint

from lit_ppo import RolloutDataModule, Step, load_agent

GAMES_AGAINST_RANDOM, GAMES_AGAINST_MCTS = 2000, 400


def judge_poker(path):
    """Give OpenSpiel the sampled policy's exact probabilities in every information state."""
    game, (policy,) = (
        RolloutDataModule.load_from_checkpoint(path).make_env().game,
        load_agent(path).policy.teams.values(),
    )
    table = TabularPolicy(game)
    seen = torch.tensor([state.information_state_tensor() for state in table.states])
    seats, everywhere = torch.tensor([state.current_player() for state in table.states]), torch.ones(len(seen)).bool()
    step = Step({"obs": seen, "@id": seats}, everywhere, everywhere, torch.tensor(table.legal_actions_mask).bool())
    table.action_probability_array[:] = policy(step, None).distribution.parts["action"].logits.double().softmax(-1)
    return {"exploitability": exploitability.exploitability(game, table)}


def move_on_board(agent, state):
    """Show an OpenSpiel board to the agent as PettingZoo would, and return its greedy move."""
    seat, marks = state.current_player(), np.array([list(row) for row in str(state).split()])
    board = np.stack([marks == "xo"[seat], marks == "xo"[1 - seat]], axis=-1).astype(np.int8)
    player = list(agent.policy.spec.agents)[seat]
    seen = {"observation": board, "action_mask": np.array(state.legal_actions_mask(), np.int8)}
    return int(agent.act({player: seen}, deterministic=True)[player])


def judge_tictactoe(path):
    agent = load_agent(path)

    def lost_lines(state, seat):
        if state.is_terminal():
            return state.returns()[seat] < 0
        moves = [move_on_board(agent, state)] if state.current_player() == seat else state.legal_actions()
        return sum(lost_lines(state.child(move), seat) for move in moves)

    start = pyspiel.load_game("tic_tac_toe").new_initial_state()
    return {"lines of play that it loses": sum(lost_lines(start, seat) for seat in (0, 1))}


def judge_nim(path):
    """A position is won exactly if the heaps' bitwise sum is not 0, and a perfect move makes it 0 (Bouton 1901)."""
    agent, env = load_agent(path), RolloutDataModule.load_from_checkpoint(path).make_env()
    positions, mistakes = 0, 0
    for heaps, player in product(product(range(env.stones + 1), repeat=env.heaps), env.possible_agents):
        if reduce(xor, heaps):
            left = np.array(heaps)
            mask = (np.arange(env.stones) < left[:, None]).ravel()
            move = agent.act({player: left}, {player: {"action_mask": mask}}, deterministic=True)[player]
            heap, taken = divmod(move, env.stones)
            left[heap] -= taken + 1
            positions, mistakes = positions + 1, mistakes + bool(reduce(xor, left))
    return {f"mistakes in {positions} won positions": mistakes}


def judge_connect_four(path):
    agent, game, rng = load_agent(path), pyspiel.load_game("connect_four"), np.random.RandomState(0)
    searcher = mcts.MCTSBot(game, 2, 100, mcts.RandomRolloutEvaluator(1, rng), random_state=rng)
    opponents = {
        "random": (lambda state: rng.choice(state.legal_actions()), GAMES_AGAINST_RANDOM),
        "MCTS": (searcher.step, GAMES_AGAINST_MCTS),
    }
    scores = {}
    for name, (opponent, games) in opponents.items():
        returns = []
        for seat in np.arange(games) % 2:
            state = game.new_initial_state()
            while not state.is_terminal():
                state.apply_action(move_on_board(agent, state) if state.current_player() == seat else opponent(state))
            returns.append(state.returns()[seat])
        scores[f"wins against {name}"] = np.mean(np.equal(returns, 1))
    return scores


GAMES = {
    "kuhn": ("--config=kuhn", judge_poker),
    "leduc": ("--config=overlays/self_play --data.env=openspiel:leduc_poker", judge_poker),
    "tictactoe": ("--config=tictactoe", judge_tictactoe),
    "nim": ("--config=overlays/self_play --data.env=own_game.Nim", judge_nim),
    "connect_four": ("--config=connect_four", judge_connect_four),
    "tag": ("--config=tag", judge_tag),
}


def measure(name: str, bench: Bench) -> list[str]:
    options, judge = GAMES[name]
    runs = bench.train(options)
    by_seed = [judge(checkpoint(run)) for run in runs]
    return [*size(runs), "; ".join(f"{figure} {interval([own[figure] for own in by_seed])}" for figure in by_seed[0])]


if __name__ == "__main__":
    main(__file__, ["Game", "Steps", "Seeds", "The last policy's"], GAMES, measure)
