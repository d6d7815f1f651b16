"""Train the `tag` preset, and score each team against scripted opponents. The teams' returns against each other cannot
be a score, since they can stay the same when both teams improve.

python benchmarks/tag.py
"""

from pathlib import Path

import numpy as np
from common import parser_of, sweep
from mpe2 import simple_tag_v4
from particles import DIRECTIONS, Policy, mean_returns
from scores import EPISODES, markdown, with_interval

from lit_ppo import load_agent

SEEDS = range(21, 26)
PREY, ADVERSARY = "agent_0", "adversary_0"
AHEAD = 0.4  # how far a unit of velocity carries an agent that coasts to a stop


def chase(seen: np.ndarray) -> int:
    """Push towards the place where the prey would come to a stop."""
    velocity, prey, prey_velocity = seen[:2], seen[12:14], seen[14:16]
    return (DIRECTIONS @ (prey + AHEAD * (prey_velocity - velocity))).argmax()


def flee(seen: np.ndarray) -> int:
    """Push towards the place that is furthest from the nearest adversary, and inside the field."""
    velocity, position, adversaries = seen[:2], seen[2:4], seen[8:14].reshape(3, 2)
    moves = AHEAD * (velocity + 0.4 * DIRECTIONS)
    nearest = np.linalg.norm(adversaries - moves[:, None], axis=-1).min(1)
    outside = (abs(position + moves) - 0.9).clip(min=0).sum(1)
    return (nearest - 10 * outside).argmax()


def scripted(observations: dict) -> dict:
    return {name: (flee if name == PREY else chase)(seen) for name, seen in observations.items()}


def play(adversaries: Policy, prey: Policy, seed: int) -> dict[str, float]:
    """Return each agent's mean return when one policy plays the adversaries and another plays the prey."""

    def both(observations: dict) -> dict:
        return adversaries(observations) | {PREY: prey(observations)[PREY]}

    return mean_returns(simple_tag_v4.parallel_env(), both, seed, EPISODES)


def scores(policy: Policy, seed: int) -> tuple[float, float]:
    """Return what the policy earns as the adversaries and as the prey, each against the script."""
    return play(policy, scripted, seed)[ADVERSARY], play(scripted, policy, seed)[PREY]


def row(name: str, by_seed: list[tuple[float, float]]) -> list[str]:
    return [name, *(f"{with_interval(own)} (worst {min(own):.3g})" for own in zip(*by_seed, strict=True))]


def trained(run: Path) -> Policy:
    return load_agent(run / "checkpoints" / "last.ckpt").act


def main() -> None:
    arguments = parser_of(__doc__, "runs/tag").parse_args()
    runs = sweep(arguments.folder, ["--config=tag"], len(SEEDS), arguments.jobs, SEEDS[0])
    rows = [
        row("`tag`", [scores(trained(run), seed) for run, seed in zip(runs, SEEDS, strict=True)]),
        row("The script", [scores(scripted, seed) for seed in SEEDS]),
    ]
    print(markdown(["Player", "As the adversaries", "As the prey"], rows))


if __name__ == "__main__":
    main()
