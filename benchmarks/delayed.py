"""Self-imitation's own experiment (Oh et al. 2018): MuJoCo tasks that pay their reward only every 20 steps."""

from parts.table import interval, main, size
from parts.training import CLASSIC, Bench, evaluated_once, last

DELAYED = f"--data.wrappers+ lit_ppo.envs.wrappers.DelayReward --data.total_steps 2048000 {evaluated_once(20)}"
PAPER = (
    f"{CLASSIC} --data.num_envs 16 --data.passes 10 --data.num_minibatches 32 --data.normalize_rewards true "
    "--model.learning_rate 5e-5 --model.anneal false --model.normalize_values false"
)
# PPO's options, and those that add self-imitation.
SETTINGS = {
    "": ("", "--config overlays/sil"),
    "_paper": (PAPER, "--data.replay.admit all --model.sil.max_nlogp 100 --model.sil.normalize false"),
}
ENVS = {"swimmer": "Swimmer-v5", "walker2d": "Walker2d-v5"}
TASKS = {task + suffix: (env, *own) for suffix, own in SETTINGS.items() for task, env in ENVS.items()}


def measure(name: str, bench: Bench) -> list[str]:
    env, ppo, sil = TASKS[name]
    plain = f"--data.env {env} {DELAYED} --model.compile true {ppo}"
    both = [bench.train(plain, name="ppo"), bench.train(f"{plain} {sil}", name="sil")]
    return [*size(both[0]), *(interval(last(runs, "eval/return")) for runs in both)]


if __name__ == "__main__":
    main(__file__, ["Task", "Steps", "Seeds", "PPO", "With self-imitation"], TASKS, measure)
