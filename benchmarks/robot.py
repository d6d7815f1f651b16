"""Train ours and rsl_rl on a batched simulator, and score both by one loop of greedy episodes."""

import contextlib
import json
import multiprocessing
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch
from parts.rsl_rl_peer import JointsForRslRl, PoolForRslRl, make_runner
from parts.table import interval, main, number, seeds_text, size, steps_text
from parts.training import SEEDS, Bench, checkpoint
from torch import Tensor

from lit_ppo import Step, load_agent

GO1, TRACKING, TEST_SEED = "Go1JoystickFlatTerrain-v1", "reward_tracking_lin_vel", 10**6
ENVS, EPOCHS, ROLLOUT_STEPS = 256, 80, 24  # on the joints
STEPS = ENVS * EPOCHS * ROLLOUT_STEPS
ROWS = ("go1", "go1_standing", "joints", "joints_rsl_rl")

Act = Callable[..., Tensor]  # from the observation's groups to the actions


@torch.inference_mode()
def score(task: str, act: Act) -> dict[str, float]:
    """Return the mean return of each env's first episode, and go1's tracking reward for each step."""
    torch.manual_seed(TEST_SEED)
    env = PoolForRslRl(GO1, 64, TEST_SEED) if task == "go1" else JointsForRslRl(1000)
    obs, returns, running = env.get_observations(), torch.zeros(env.num_envs), torch.ones(env.num_envs, dtype=bool)
    tracking = []
    while running.any():
        obs, reward, dones, extras = env.step(act(obs))
        returns, running = returns + reward * running, running & ~dones
        tracking.append(extras["log"].get(TRACKING))
    return {"return": returns.mean().item()} | ({TRACKING: fmean(tracking)} if task == "go1" else {})


def greedy(run: Path, entry: str) -> Act:
    """`entry` is our name for the actor's group."""
    policy = load_agent(checkpoint(run)).policy

    def act(obs) -> Tensor:
        flags = torch.ones(len(obs), dtype=bool)
        actions, *_ = policy.act(Step({entry: obs["policy"]}, flags, flags), None)
        return actions["action"]

    return act


def rsl_rl(seed: int, folder: Path) -> dict[str, float]:
    kept = folder / f"{seed}.json"
    if not kept.exists():
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        with contextlib.redirect_stdout(None):
            runner = make_runner(JointsForRslRl(ENVS), folder / str(seed))
            runner.learn(EPOCHS, init_at_random_ep_len=True)
        kept.write_text(json.dumps(score("joints", runner.get_inference_policy())))
    return json.loads(kept.read_text())


def cells(scores: list[dict[str, float]]) -> list[str]:
    returns, tracking = ([own[key] for own in scores if key in own] for key in ("return", TRACKING))
    return [interval(returns), number(min(returns)), interval(tracking) if tracking else ""]


def measure(name: str, bench: Bench) -> list[str]:
    if name == "go1":
        runs = bench.train("--config go1", SEEDS[:3])
        return [*size(runs), *cells([score("go1", greedy(run, "state")) for run in runs])]
    if name == "go1_standing":
        standing = score("go1", lambda obs: torch.zeros(len(obs), 12))
        return ["", "", number(standing["return"]), "", number(standing[TRACKING])]
    if name == "joints":
        sizes = f"--data.num_envs {ENVS} --data.total_steps {STEPS} --trainer.accelerator cpu"
        runs = bench.train(f"--config overlays/robot --data.env own_simulator.Joints {sizes}")
        return [*size(runs), *cells([score("joints", greedy(run, "policy")) for run in runs])]

    seeds = SEEDS[: bench.most_seeds]
    with multiprocessing.Pool(bench.jobs) as pool:
        scores = pool.starmap(rsl_rl, [(seed, bench.folder) for seed in seeds], chunksize=1)
    return [steps_text(STEPS), seeds_text(seeds), *cells(scores)]


if __name__ == "__main__":
    main(__file__, ["Policy", "Steps", "Seeds", "Return", "Worst seed", "Velocity tracking"], ROWS, measure)
