"""What a `Survey` says about a batched simulator, or any other env that comes as a vector env."""

from collections.abc import Iterator

import torch
from gymnasium.vector import AutoresetMode

from lit_ppo.envs.tensor_env import TensorVectorEnv
from lit_ppo.tools.doctor import SEE_AN_ENDING, Finding
from lit_ppo.tools.doctor.survey import Survey

ENOUGH = 8  # episodes must end before a pattern in all of their endings is reported
MODES = {
    AutoresetMode.SAME_STEP: "It starts the next episode in the step that ends one",
    AutoresetMode.NEXT_STEP: "It starts the next episode in the step after one ends, which is left out of training",
    AutoresetMode.DISABLED: "Each env is reset when its episode ends",
}


def of_a_batch(survey: Survey) -> Iterator[Finding]:
    yield _resets(survey)
    if isinstance(survey.roller.envs, TensorVectorEnv):  # `repeats.resume` tests these
        return
    text = "It will not be exact, and new episodes will start. The weights, statistics and metrics are kept."
    advice = "For an exact resume, write it as a TensorEnv, or as a Gymnasium Env with vectorization sync or async."
    yield Finding("note", "resume", text, advice)


def _resets(survey: Survey) -> Finding:
    endings, mode = survey.endings, survey.roller.autoreset_mode
    if not endings["all"]:
        return Finding("note", "resets", "Unknown: no episode ended.", SEE_AN_ENDING)
    lengths = [episode.length for episode in survey.roller.episodes.kept]
    if (
        max(lengths, default=1) > 1
        and endings["followed"] >= ENOUGH
        and endings["at_once"] >= endings["followed"] * 0.99
    ):
        text = "Once an env's episode has ended, it ends again at every step, so the env does not reset itself."
        return Finding("problem", "resets", text, "In step, reset each env whose episode has ended.")
    if mode is AutoresetMode.SAME_STEP and endings["unpaid"] == endings["followed"] >= ENOUGH:
        rewards = torch.cat(survey.rewards)
        if int((rewards == 0).sum()) <= endings["all"]:
            text = "Only the step after an episode's end has no reward, so it seems to be a filler step."
            return Finding(
                "warning", "resets", text, "If the env resets in that step, set data.autoreset to next_step."
            )
    if mode is AutoresetMode.SAME_STEP and endings["before"] == endings["all"]:
        text = 'It gives no info["final_obs"], so the last step before a time-out is not trained on.'
        advice = 'To train on it, give all envs\' observations from before any reset as info["final_obs"].'
        return Finding("note", "resets", text, advice)
    if mode is AutoresetMode.SAME_STEP and endings["after"] == endings["all"] >= ENOUGH:
        text = "Each final observation equals the next episode's first, so time-outs get the wrong value."
        return Finding("problem", "resets", text, "Copy the final observations before the reset overwrites them.")
    return Finding("ok", "resets", f"{MODES[mode]}.")
