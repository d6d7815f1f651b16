"""Train the turn-based presets by self-play, and let OpenSpiel or an exhaustive search judge the last policy.

python benchmarks/games.py kuhn leduc tictactoe nim    # five seeds each
python benchmarks/games.py connect_four --seeds 1
"""

import argparse
import sys
from functools import reduce
from itertools import product
from operator import xor
from pathlib import Path

import numpy as np
import pyspiel
import torch
from common import read, train_all
from open_spiel.python.algorithms import exploitability, mcts
from open_spiel.python.policy import TabularPolicy

from lit_ppo import RolloutDataModule, Step, load_agent

sys.path.append(str(Path(__file__).parents[1]))  # for `examples`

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
    return {f"lines lost from seat {seat}": lost_lines(start, seat) for seat in (0, 1)}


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
    return {"won positions": positions, "of them thrown away": mistakes}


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
        scores |= {
            f"wins against {name}": np.mean(np.equal(returns, 1)),
            f"draws with {name}": np.mean(np.equal(returns, 0)),
        }
    return scores


GAMES = {
    "kuhn": ("--config=kuhn", judge_poker),
    "leduc": ("--config=overlays/self_play --data.env=openspiel:leduc_poker", judge_poker),
    "tictactoe": ("--config=tictactoe", judge_tictactoe),
    "nim": ("--config=overlays/self_play --data.env=examples.own_game.Nim", judge_nim),
    "connect_four": ("--config=connect_four", judge_connect_four),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("games", nargs="+", choices=GAMES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("runs/games"))
    options, extra = parser.parse_known_args()
    settings = {options.output / name: (GAMES[name][0], options.seeds) for name in options.games}
    for folder, runs in train_all(settings, extra, options.jobs).items():
        for run in runs:
            last = read(run)[-1]
            scores = GAMES[folder.name][1](run / "checkpoints/last.ckpt")
            figures = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
            cost = f"{last['env_steps']:,.0f} steps in {last['time/seconds']:.0f} s"
            print(f"{folder.name}, seed {run.name}: {figures}; {cost}")
