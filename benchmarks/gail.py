"""Train an expert, record five of its episodes, and train on `gail`'s reward for their observations alone."""

import shlex

from parts.sb3_peer import random_return
from parts.table import interval, main, number, size
from parts.training import Bench, evaluated_once, last, record

# Each env's steps for the expert and for `gail`.
TASKS = {
    "Pendulum-v1": (100_000, 100_000),
    "Acrobot-v1": (200_000, 100_000),
    "Hopper-v5": (500_000, 500_000),
    "LunarLander-v3": (400_000, 300_000),
}
EXPERT_SEEDS = range(100, 101)
DEMONSTRATIONS = 5


def measure(name: str, bench: Bench) -> list[str]:
    expert_steps, steps = TASKS[name]
    task = f"--data.env envpool:{name} {evaluated_once(100)}"
    expert = bench.train(f"{task} --data.total_steps {expert_steps}", EXPERT_SEEDS, "expert")
    record(expert[0], DEMONSTRATIONS, demos := bench.folder / "demos")

    gail = f"--data.reward_weight 0 --model.signals.gail.init_args.demonstrations {shlex.quote(str(demos))}"
    runs = bench.train(f"{task} --data.total_steps {steps} {gail}", name="gail")
    scores = last(runs, "eval/return")
    ends = (random_return(f"envpool:{name}"), *last(expert, "eval/return"))
    return [*size(runs), *map(number, ends), interval(scores), number(min(scores))]


if __name__ == "__main__":
    main(__file__, ["Env", "Steps", "Seeds", "Random", "Expert", "`gail`", "Worst seed"], TASKS, measure)
