"""The work that `speed.py` times, and how each library is asked to do it. Each runs in a process of its own."""

import json
import os
import resource
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    env: str
    envs: int
    steps: int
    passes: int
    minibatches: int
    epochs: int  # in one turn
    ours: str = ""  # further options of `fit`
    policy: str = "MlpPolicy"
    policy_kwargs: dict = field(default_factory=lambda: {"net_arch": [64, 64]})
    peer: str = "sb3"
    cores: int = 1


LSTM = {"policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 64, "net_arch": [64]}}
CNN = {"policy": "CnnPolicy", "policy_kwargs": {}}
ENVPOOL = (
    "--data.env envpool:Pong-v5 --data.sign_rewards true --model.normalize_values false "
    "--model.network.shared true --model.network.hidden_sizes []"
)
WORKLOADS = {
    "classic": Workload("CartPole-v1", 8, 128, 4, 4, 6),
    "control": Workload("Pendulum-v1", 1, 2048, 10, 32, 1),
    "LSTM": Workload(
        "CartPole-v1", 8, 128, 4, 4, 2, "--config overlays/lstm --model.network.hidden_sizes [64]", **LSTM
    ),
    "wide": Workload("CartPole-v1", 256, 32, 4, 4, 4, "--data.vectorization native"),
    "images": Workload("ALE/Pong-v5", 8, 128, 4, 4, 1, "--config pong --data.vectorization sync", **CNN),
    "images-2": Workload("ALE/Pong-v5", 8, 128, 4, 4, 1, ENVPOOL, **CNN, cores=2),
}
TENSOR_ENVS = {"CartPole-v1": "tensor_env.CartPole", "Pendulum-v1": "tensor_env.Pendulum"}
ROBOT = "--config overlays/robot --model.learning_rate 1e-3"
WORKLOADS |= {
    f"robot-{envs}": Workload("own_simulator.Joints", envs, 24, 5, 4, epochs, ROBOT, peer="rsl_rl")
    for envs, epochs in ((64, 8), (1024, 1), (4096, 1))
}
sys.path.append(str(Path(__file__).parents[1] / "examples"))
ENDLESS = 10**9  # steps. `speed.py` ends the process


class Turns:
    """Lets the process run for `epochs` epochs at a time. It reports on each turn, and waits to be given the next.

    The first report comes at the first epoch's start, and so ends the start-up.
    """

    def __init__(self, epochs: int) -> None:
        self.epochs, self.done, self.started = epochs, 0, 0.0
        self.parts = Counter()

    def epoch_starts(self) -> None:
        if self.done % self.epochs == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(
                "turn",
                json.dumps({"seconds": time.perf_counter() - self.started, "peak": peak, **self.parts}),
                flush=True,
            )
            if not sys.stdin.readline():
                sys.exit()
            self.started, self.parts = time.perf_counter(), Counter()
        self.done += 1


def ours(work: Workload, device: str, options: str = "") -> None:
    """The `fit` command, with its normalisers, checks and metrics file, but no evaluation and no W&B."""
    from pytorch_lightning import Callback

    from lit_ppo import PPO
    from lit_ppo.cli import main

    turns = Turns(work.epochs)

    class TakesTurns(Callback):
        def on_train_epoch_start(self, trainer, module) -> None:
            for part in ("env", "acting", "update"):
                turns.parts[part] += float(trainer.callback_metrics.get(f"time/{part}", 0))
            if trainer.is_global_zero:
                turns.epoch_starts()
            trainer.strategy.barrier()

    PPO.configure_callbacks = lambda self: TakesTurns()
    given = f"""--data.env {work.env} --data.num_envs {work.envs} --data.total_steps {ENDLESS}
        --data.rollout_steps {work.steps} --data.passes {work.passes} --data.num_minibatches {work.minibatches}
        --model.learning_rate 3e-4 --evaluation.episodes 0 --wandb.mode disabled --trainer.accelerator {device}
        --run_dir {os.environ["RUN_DIR"]} {work.ours}"""
    if work.peer == "rsl_rl":
        given += f" --data.env_kwargs.device {device}"
    sys.exit(main(["fit", *given.split(), *options.split()]))


def ours_on_tensors(work: Workload, device: str) -> None:
    ours(work, device, f"--model.compile true --data.env {TENSOR_ENVS[work.env]} --data.vectorization sync")


def peer(work: Workload, device: str, library: str) -> None:
    """With its defaults, apart from the sizes."""
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    if library == "sbx":
        from sbx import PPO
    elif work.policy == LSTM["policy"]:
        from sb3_contrib import RecurrentPPO as PPO
    else:
        from stable_baselines3 import PPO

    turns = Turns(work.epochs)

    class TakesTurns(BaseCallback):
        def _on_rollout_start(self) -> None:
            turns.epoch_starts()

        def _on_step(self) -> bool:
            return True

    makers = [lambda: make_env(work.env)] * work.envs
    envs = DummyVecEnv(makers) if work.cores == 1 else SubprocVecEnv(makers, start_method="fork")
    sizes = {"n_steps": work.steps, "n_epochs": work.passes, "batch_size": work.envs * work.steps // work.minibatches}
    model = PPO(work.policy, envs, **sizes, policy_kwargs=dict(work.policy_kwargs), seed=0, device=device)
    model.learn(ENDLESS, TakesTurns())


def rsl_rl(work: Workload, device: str) -> None:
    """Its own runner, with its observation normalisers, checks and TensorBoard log."""
    from rsl_rl_peer import JointsForRslRl, make_runner

    turns = Turns(work.epochs)
    runner = make_runner(JointsForRslRl(work.envs, device=device), Path(os.environ["RUN_DIR"]), device)
    runner.iteration_callbacks.append(lambda *_: turns.epoch_starts())
    turns.epoch_starts()
    runner.learn(ENDLESS, init_at_random_ep_len=True)


def rejax(work: Workload, device: str) -> None:
    """On gymnax's form of the env, with each turn's epochs compiled as one call."""
    import jax
    from rejax import PPO

    sizes = {"num_envs": work.envs, "num_steps": work.steps, "num_minibatches": work.minibatches}
    ppo = PPO.create(env=work.env, **sizes, num_epochs=work.passes, agent_kwargs={"activation": "tanh"})
    turn = jax.jit(lambda state: jax.lax.fori_loop(0, work.epochs, lambda _, own: ppo.train_iteration(own), state))
    turns, state = Turns(1), ppo.init_state(jax.random.PRNGKey(0))
    # The first state has weakly typed numbers, with which the second turn would be compiled again.
    state = jax.tree.map(lambda own, later: jax.numpy.asarray(own, later.dtype), state, jax.eval_shape(turn, state))
    while True:
        turns.epoch_starts()
        state = jax.block_until_ready(turn(state))


def env_alone(work: Workload, device: str) -> None:
    """Gymnasium's vector env, on random actions that were drawn beforehand."""
    import gymnasium as gym

    if "native" in work.ours:
        envs = gym.make_vec(work.env, work.envs, vectorization_mode="vector_entry_point")
    else:
        envs = gym.vector.SyncVectorEnv([lambda: make_env(work.env)] * work.envs, copy=False)
    envs.reset(seed=0)
    turns, actions = Turns(work.epochs), [envs.action_space.sample() for _ in range(work.steps)]
    while True:
        turns.epoch_starts()
        for action in actions:
            envs.step(action)


def make_env(name: str):
    """Pong is as `configs/pong.yaml` has it."""
    import gymnasium as gym

    if not name.startswith("ALE/"):
        return gym.make(name)
    env = gym.make(f"ale_py:{name}", frameskip=1, repeat_action_probability=0.0)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


CONTENDERS = {
    "env": env_alone,
    "sb3": lambda *given: peer(*given, "sb3"),
    "sbx": lambda *given: peer(*given, "sbx"),
    "rejax": rejax,
    "rsl_rl": rsl_rl,
    "eager": ours,
    "compiled": lambda *given: ours(*given, "--model.compile true"),
    "tensor": ours_on_tensors,
    "two-ranks": lambda *given: ours(*given, "--config overlays/ddp"),
}


def contenders_for(workload: str) -> list[str]:
    work, left_out = WORKLOADS[workload], {"rsl_rl"}
    if work.peer == "rsl_rl" or work.cores > 1:
        return [work.peer, "eager", "compiled"]
    if work.policy == LSTM["policy"]:
        left_out |= {"sbx", "rejax"}  # they have none
    if work.env not in TENSOR_ENVS:
        left_out |= {"tensor", "rejax"}
    return [name for name in CONTENDERS if name not in left_out]


if __name__ == "__main__":
    workload, contender, device = sys.argv[1:]
    CONTENDERS[contender](WORKLOADS[workload], device)
