"""The work that `speed.py` times, and how each library is asked to do it. Each runs in a process of its own."""

import json
import os
import resource
import sys
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from parts.arithmetic import Product, best_rate, kernels, lstm, mlp, nature_cnn


@dataclass(frozen=True)
class Workload:
    env: str
    envs: int
    steps: int
    passes: int
    minibatches: int
    networks: list[Product]  # the actor's and the critic's
    ours: str = ""  # further options of `fit`
    policy: str = "MlpPolicy"
    policy_kwargs: dict = field(default_factory=lambda: {"net_arch": [64, 64]})
    peer: str = "sb3"
    cores: int = 1
    turns: int = 15

    @property
    def has_lstm(self) -> bool:
        return self.policy == "MlpLstmPolicy"


CARTPOLE_NETWORKS = mlp(4, 64, 64, 2) + mlp(4, 64, 64, 1)
LSTM = Workload(
    *("CartPole-v1", 8, 128, 4, 4),
    networks=lstm(4, 64, 64, 2) + lstm(4, 64, 64, 1),
    ours="--config overlays/lstm --model.network.hidden_sizes [64]",
    policy="MlpLstmPolicy",
    policy_kwargs={"lstm_hidden_size": 64, "net_arch": [64]},
)
IMAGES = Workload(
    *("ALE/Pong-v5", 8, 128, 4, 4),
    networks=nature_cnn(6 + 1),  # shared
    ours="--config pong --data.vectorization sync",
    policy="CnnPolicy",
    policy_kwargs={},
    turns=3,
)
ENVPOOL = (
    "--data.env envpool:Pong-v5 --data.sign_rewards true --model.normalize_values false "
    "--model.network.shared true --model.network.hidden_sizes []"
)
ROBOT = Workload(
    *("own_simulator.Joints", 64, 24, 5, 4),
    networks=mlp(48, 128, 128, 128, 12) + mlp(48 + 12, 128, 128, 128, 1),
    ours="--config overlays/robot --model.learning_rate 1e-3",
    peer="rsl_rl",
)
WORKLOADS = {
    "classic": Workload("CartPole-v1", 8, 128, 4, 4, CARTPOLE_NETWORKS),
    "control": Workload("Pendulum-v1", 1, 2048, 10, 32, 2 * mlp(3, 64, 64, 1)),
    "LSTM": LSTM,
    "LSTM-whole": replace(LSTM, ours=f"{LSTM.ours} --data.chunk_length {LSTM.steps}"),
    "wide": Workload("CartPole-v1", 256, 32, 4, 4, CARTPOLE_NETWORKS, "--data.vectorization native"),
    "images": IMAGES,
    "images-2": replace(IMAGES, ours=ENVPOOL, cores=2),
    "robot-64": ROBOT,
    "robot-1024": replace(ROBOT, envs=1024),
    "robot-4096": replace(ROBOT, envs=4096, turns=3),
}
TENSOR_ENVS = {"CartPole-v1": "tensor_env.CartPole", "Pendulum-v1": "tensor_env.Pendulum"}
sys.path.append(str(Path(__file__).parents[2] / "examples"))
ENDLESS = 10**9  # steps. `speed.py` ends the process
REJAX_EPOCHS = 4  # in one compiled call


class Turns:
    """Lets the process run for a turn at a time. It reports on each turn, and waits to be given the next.

    A turn is whole epochs, and is given as the least epochs and seconds that it lasts. The first report comes at the
    first epoch's start, and so ends the start-up.
    """

    def __init__(self) -> None:
        self.least_epochs = self.least_seconds = 0
        self.epochs = 0
        self.started = time.perf_counter()
        self.parts = Counter()

    def epoch_starts(self, epochs: int = 1) -> None:
        seconds = time.perf_counter() - self.started
        if self.epochs >= self.least_epochs and seconds >= self.least_seconds:
            self._report(seconds)
            self._wait()
        self.epochs += epochs

    def _report(self, seconds: float) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print("turn", json.dumps({"epochs": self.epochs, "seconds": seconds, "peak": peak, "parts": self.parts}))
        sys.stdout.flush()

    def _wait(self) -> None:
        if not (line := sys.stdin.readline()):
            sys.exit()
        self.least_epochs, self.least_seconds = map(float, line.split())
        self.epochs = 0
        self.parts = Counter()
        self.started = time.perf_counter()


def fit_options(work: Workload, device: str) -> list[str]:
    """The sizes come last, so that they replace a preset's."""
    options = f"""--config overlays/classic --data.env {work.env} --model.learning_rate 3e-4 {work.ours}
        --data.num_envs {work.envs} --data.total_steps {ENDLESS} --data.rollout_steps {work.steps}
        --data.passes {work.passes} --data.num_minibatches {work.minibatches}
        --evaluation.episodes 0 --wandb.mode disabled --trainer.accelerator {device}"""
    if work.peer == "rsl_rl":
        options += f" --data.env_kwargs.device {device}"
    return options.split()


def ours(work: Workload, device: str, options: str) -> None:
    """The `fit` command, with its normalisers, checks and metrics file, but no evaluation and no W&B."""
    from pytorch_lightning import Callback

    from lit_ppo import PPO
    from lit_ppo.cli import main

    turns = Turns()

    class TakesTurns(Callback):
        def on_train_epoch_start(self, trainer, module) -> None:
            for part in ("env", "acting", "update"):
                turns.parts[part] += float(trainer.callback_metrics.get(f"time/{part}", 0))
            if trainer.is_global_zero:
                turns.epoch_starts()
            trainer.strategy.barrier()

    PPO.configure_callbacks = lambda self: TakesTurns()
    sys.exit(main(["fit", *fit_options(work, device), *options.split(), "--run_dir", os.environ["RUN_DIR"]]))


def ours_on_tensors(work: Workload, device: str) -> None:
    ours(work, device, f"--model.compile true --data.env {TENSOR_ENVS[work.env]} --data.vectorization sync")


def peer(work: Workload, device: str, library: str) -> None:
    """With its defaults, apart from the sizes."""
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    if library == "sbx":
        from sbx import PPO
    elif work.has_lstm:
        from sb3_contrib import RecurrentPPO as PPO
    else:
        from stable_baselines3 import PPO

    turns = Turns()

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
    from parts.rsl_rl_peer import JointsForRslRl, make_runner

    turns = Turns()
    runner = make_runner(JointsForRslRl(work.envs, device=device), Path(os.environ["RUN_DIR"]), device)
    runner.iteration_callbacks.append(lambda *_: turns.epoch_starts())
    turns.epoch_starts()
    runner.learn(ENDLESS, init_at_random_ep_len=True)


def rejax(work: Workload, device: str) -> None:
    """On gymnax's form of the env, with several epochs compiled as one call."""
    import jax
    from rejax import PPO

    sizes = {"num_envs": work.envs, "num_steps": work.steps, "num_minibatches": work.minibatches}
    ppo = PPO.create(env=work.env, **sizes, num_epochs=work.passes, agent_kwargs={"activation": "tanh"})
    turn = jax.jit(lambda state: jax.lax.fori_loop(0, REJAX_EPOCHS, lambda _, own: ppo.train_iteration(own), state))
    turns, state = Turns(), ppo.init_state(jax.random.PRNGKey(0))
    # The first state has weakly typed numbers, with which the second turn would be compiled again.
    state = jax.tree.map(lambda own, later: jax.numpy.asarray(own, later.dtype), state, jax.eval_shape(turn, state))
    while True:
        turns.epoch_starts(REJAX_EPOCHS)
        state = jax.block_until_ready(turn(state))


def env_alone(work: Workload, device: str) -> None:
    """Gymnasium's vector env, on random actions that were drawn beforehand."""
    import gymnasium as gym

    if "native" in work.ours:
        envs = gym.make_vec(work.env, work.envs, vectorization_mode="vector_entry_point")
    else:
        envs = gym.vector.SyncVectorEnv([lambda: make_env(work.env)] * work.envs, copy=False)
    envs.reset(seed=0)
    turns, actions = Turns(), [envs.action_space.sample() for _ in range(work.steps)]
    while True:
        turns.epoch_starts()
        for action in actions:
            envs.step(action)


def matrices(work: Workload, device: str) -> None:
    """Large matrix products alone. In place of the parts of an epoch, it reports each kernel's best rate."""
    turns, timed = Turns(), kernels(device)
    while True:
        turns.epoch_starts()
        for name, (kernel, flops) in timed.items():
            turns.parts[name] = max(turns.parts[name], best_rate(kernel, flops))


def make_env(name: str):
    """Pong is as `configs/pong.yaml` has it."""
    import gymnasium as gym

    if not name.startswith("ALE/"):
        return gym.make(name)
    env = gym.make(f"ale_py:{name}", frameskip=1, repeat_action_probability=0.0)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


CONTENDERS = {
    "env": env_alone,
    "sb3": partial(peer, library="sb3"),
    "sbx": partial(peer, library="sbx"),
    "rejax": rejax,
    "rsl_rl": rsl_rl,
    "eager": partial(ours, options="--model.compile false"),
    "compiled": partial(ours, options="--model.compile true"),
    "tensor": ours_on_tensors,
    "two-ranks": partial(ours, options="--model.compile false --config overlays/ddp"),
}


def contenders_for(workload: str) -> list[str]:
    work, left_out = WORKLOADS[workload], {"rsl_rl"}
    if work.peer == "rsl_rl" or work.cores > 1:
        return [work.peer, "eager", "compiled"]
    if work.has_lstm:
        left_out |= {"sbx", "rejax"}  # they have none
    if work.env not in TENSOR_ENVS:
        left_out |= {"tensor", "rejax"}
    return [name for name in CONTENDERS if name not in left_out]


def packages_for(workload: str, contender: str) -> list[str]:
    """Return what it imports beyond our main dependencies."""
    work = WORKLOADS[workload]
    packages = {
        "sb3": ["sb3_contrib" if work.has_lstm else "stable_baselines3"],
        "sbx": ["sbx"],
        "rejax": ["rejax"],
        "rsl_rl": ["rsl_rl"],
    }.get(contender, [])
    if work.ours == ENVPOOL and contender != work.peer:
        return ["envpool"]
    return [*packages, "ale_py", "cv2"] if work.env.startswith("ALE/") else packages


if __name__ == "__main__":
    workload, contender, device = sys.argv[1:]
    (CONTENDERS | {"matrices": matrices})[contender](WORKLOADS[workload], device)
