"""Train Pendulum at batch sizes 1, 1/4 and 1/16: with PPO-EWMA's recipe, and with the settings of size 1."""

import math

from parts.table import interval, main, size
from parts.training import CLASSIC, Bench, evaluated_once, last

TASK = (
    f"{CLASSIC} --data.env Pendulum-v1 --data.gamma 0.95 --data.total_steps 196608 --data.rollout_steps 32 "
    f"--data.passes 1 --data.num_minibatches 8 {evaluated_once(16)} --evaluation.deterministic false"
)
ENVS, RATE, DECAY = 64, 4e-3, 0.889  # at batch size 1
DIVISORS = (1, 4, 16)
SETTINGS = ("ewma_recipe", "ewma_unchanged", "ppo_unchanged")


def options(setting: str, divisor: int) -> str:
    c = divisor if setting == "ewma_recipe" else 1
    age, span = c * DECAY / (1 - DECAY), c
    ppo = f"{TASK} --data.num_envs {ENVS // divisor} --model.learning_rate {RATE / math.sqrt(c)}"
    ewma = f"--model.ewma.decay {age / (age + 1):.4f} --model.ewma.advantage_decay {(span - 1) / (span + 1):.4f}"
    return ppo if setting == "ppo_unchanged" else f"{ppo} {ewma}"


def measure(name: str, bench: Bench) -> list[str]:
    by_size = [bench.train(options(name, divisor), name=str(divisor)) for divisor in DIVISORS]
    return [*size(by_size[0]), *(interval(last(runs, "eval/return")) for runs in by_size)]


if __name__ == "__main__":
    main(__file__, ["Settings", "Steps", "Seeds", "Batch size 1", "1/4", "1/16"], SETTINGS, measure)
