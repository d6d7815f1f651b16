"""Train the defaults for a million steps on EnvPool's MuJoCo tasks, and score 20 greedy episodes."""

from parts.table import interval, main, number, size
from parts.training import Bench, evaluated_once, last

# The published scores of Tianshou's PPO, which has one setting, and of the RL Zoo's, which is tuned for each task.
TASKS = {
    "hopper": ("Hopper-v5", "2609", "2410"),
    "walker2d": ("Walker2d-v5", "3589", "3479"),
    "halfcheetah": ("HalfCheetah-v5", "5784", "5819"),
    "ant": ("Ant-v5", "3258", "1327"),
    "ant_v4": ("Ant-v4", "3258", "1327"),  # without the contact forces among its observations
    "humanoid": ("Humanoid-v5", "787", ""),
}


def measure(name: str, bench: Bench) -> list[str]:
    env, *published = TASKS[name]
    runs = bench.train(f"--data.env envpool:{env} --data.total_steps 999424 {evaluated_once(20)}")
    scores = last(runs, "eval/return")
    return [*size(runs), interval(scores), number(min(scores)), *published]


if __name__ == "__main__":
    main(__file__, ["Task", "Steps", "Seeds", "The defaults", "Worst seed", "Tianshou", "RL Zoo"], TASKS, measure)
