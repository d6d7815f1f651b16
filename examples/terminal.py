"""How `play.py` shows a game to a person and asks for a move. Change `show` to draw your own game."""

import numpy as np


def show(env, observation):
    """Return the env's own text if it has one, or else a board from two planes: your pieces and your opponent's."""
    if "ansi" in env.metadata.get("render_modes", ()) and isinstance(text := env.render(), str):
        return text
    board = observation.get("observation", observation) if isinstance(observation, dict) else observation
    if np.ndim(board) == 3 and board.shape[-1] == 2:
        return "\n".join(" ".join("X" if ours else "O" if theirs else "." for ours, theirs in row) for row in board)
    return str(board)


def ask(env, player, observation, info):
    space = env.action_space(player)
    mask = info.get("action_mask", observation.get("action_mask") if isinstance(observation, dict) else None)
    moves = [str(space.start + index) for index in range(space.n) if mask is None or mask[index]]
    print(f"\n{show(env, observation)}")
    while (move := input(f"Your move ({' '.join(moves)}): ").strip()) not in moves:
        print("That is not a legal move.")
    return int(move)
