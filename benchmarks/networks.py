"""Score the memories, and the encoders of sets and graphs, on tasks that need them."""

from parts.table import interval, main, number, size
from parts.training import CLASSIC, Bench, tested

EPISODES = 200
CUE = "--data.env parts.small_tasks.Cue"
RECALL = f"{CUE} --data.env_kwargs.delay 8 --data.total_steps 50000"
POPGYM = f"{CLASSIC} --data.num_envs 32 --data.passes 3 --data.num_minibatches 8 --data.total_steps 299008"
SETS = f"{CLASSIC} --model.network.ordered false"  # such short runs need its many passes


def on_popgym(task: str, memory: str) -> str:
    return f"{POPGYM} --data.env popgym-{task}Medium-v0 --config overlays/{memory} --data.chunk_length 64"


# The options, and the score by chance.
TASKS = {
    "recall_gru": (f"--config overlays/gru {RECALL}", 0.25),
    "recall_lstm": (f"--config overlays/lstm {RECALL}", 0.25),
    "recall_lstm_fast": (f"--config overlays/lstm {RECALL} --model.learning_rate 3e-3", 0.25),
    "cue": (f"--config overlays/attention {CUE}", 0.25),
    "repeat_previous": ("--config repeat_previous", -0.5),
    "repeat_previous_gru": (on_popgym("RepeatPrevious", "gru"), -0.5),
    "repeat_first": (on_popgym("RepeatFirst", "attention"), -0.5),
    "pick": (f"{SETS} --data.env parts.small_tasks.Pick --data.max_items 10 --data.total_steps 30000", 0.25),
    "two_hops": (f"{SETS} --data.env parts.small_tasks.TwoHops --data.max_items 8 --data.total_steps 20000", 0.33),
}
TESTED_WITH = {"pick": "--data.env_kwargs.fewest 10 --data.env_kwargs.most 10"}  # twice the items of training


def measure(name: str, bench: Bench) -> list[str]:
    options, chance = TASKS[name]
    runs = bench.train(options)
    scores = [tested(run, EPISODES, TESTED_WITH.get(name, ""))["return"] for run in runs]
    return [*size(runs), str(chance), interval(scores), number(min(scores))]


if __name__ == "__main__":
    main(__file__, ["Task", "Steps", "Seeds", "Chance", "Score", "Worst seed"], TASKS, measure)
