"""What `fit` says when a run ends, or has nothing left to train."""

import sys
from typing import Any

from lit_ppo.cli.resume import Changes, Plan
from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.module import PPO
from lit_ppo.runs.callbacks.progress import short


def program(classes: dict[str, type]) -> list[str]:
    """Return what follows `python` in a command that trains these classes."""
    return ["-m", "lit_ppo"] if set(classes.values()) == {PPO, RolloutDataModule} else sys.argv[:1]


def reason_not_to_train(trainer: Any, data: Any, plan: Plan, changes: Changes) -> str | None:
    steps, epochs = (plan.start.env_steps, plan.start.epochs) if plan.start else (0, 0)
    if steps >= data.total_steps:
        return f"This run is already finished, at {steps:,} steps. A larger --data.total_steps trains it further."
    if plan.is_rerun and not changes and plan.identity.get("finished_at") == steps:
        return f"A callback finished this run at {steps:,} steps. To train it further, give its --ckpt_path."
    if 0 <= trainer.fit_loop.max_epochs <= epochs:
        return f"This run is paused after {epochs} epochs. Add --trainer.max_epochs -1 to let it finish."
    return None


def unfinished(trainer: Any, data: Any, is_signalled: bool, advice: str) -> str:
    again = " --trainer.max_epochs -1" if "--ckpt_path" in advice and data.history.epochs == trainer.max_epochs else ""
    return f"{'Stopped' if is_signalled else 'Paused'} after {_progress(data)}.{advice}{again}"


def finished(model: Any, data: Any, evaluation_episodes: int, plan: Plan) -> str:
    if (score := model.epoch_log.row.get("eval/return")) is not None:
        result = f"Score {short(score)} over {evaluation_episodes} evaluation episodes."
    elif (score := data.history.metrics()["episode/return"]) is not None:
        result = f"Score {short(score)} over the last {len(data.history.episodes)} training episodes."
    else:
        result = "No episode ended, so there is no score."
    for key, limit in model.signals.limits.items():
        if (total := data.history.metrics().get(f"episode/{key}")) is not None:
            result += f" Training episodes {key} {short(total)}, against a limit of {limit:g}."
    return f"Finished {_progress(data)}. {result} The run is in {plan.folder.path}"


def _progress(data: Any) -> str:
    return f"{data.history.env_steps:,} steps in {data.history.seconds:.0f} s"
