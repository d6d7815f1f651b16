"""Playing a checkpoint's policy in its env, for `test` and for a model card."""

import re
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch

from lit_ppo.agent import load_policy
from lit_ppo.cli.settings import COMMAND_LINE, Settings, read_arguments
from lit_ppo.envs.infos import check_info_keys
from lit_ppo.envs.make import MAX_ENVS, EnvMaker, Vectorization
from lit_ppo.envs.wrapper_state import warn_if_unused
from lit_ppo.multiagent.turns.match import against, check_same_game, has_rivals
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.evaluation import MakePlayer, Score, score_episodes
from lit_ppo.rollout.evaluation_envs import EvaluationEnvs, envs_needed
from lit_ppo.runtime.building import env_check
from lit_ppo.runtime.threads import choose_threads
from lit_ppo.support.errors import BadInput, choice, count
from lit_ppo.support.seeding import seed_globals, test_seeds
from lit_ppo.support.serialization import to_serializable
from lit_ppo.tools import record, video

ENV_KEYS = {
    "env": str,
    "env_kwargs": dict,
    "wrappers": list[str | dict],
    "num_envs": int,
    "vectorization": str,
    "max_items": int | None,
}


class Rules(NamedTuple):
    episodes: int
    seed: int = 0
    deterministic: bool = True
    max_steps: int | None = None

    @property
    def seeds(self) -> range:
        return test_seeds(self.seed, self.episodes)


class Scoring:
    """A checkpoint's policy, and the env that it was trained on, as changed by the --data options."""

    def __init__(self, path: Path, env_options: list[str], datamodule_class: Any, opponent: str | None = None) -> None:
        policy, checkpoint = load_policy(path, imports=True)
        maker, self._num_envs = _env_maker(checkpoint, env_options, datamodule_class)
        if maker.max_items is not None:  # an option may have changed it
            policy, _ = load_policy(path, imports=True, max_items=maker.max_items)
        if any(word.startswith(("--data.env", "--data.wrappers")) for word in env_options):
            policy.longest_episode = None  # another env's episodes may be longer
        self._player, self._rival = _player(opponent, policy, maker.max_items)
        self._maker = replace(maker, with_state=getattr(policy.spec, "method", "ippo") != "ippo")
        self._has_recorded = False
        self.policy, self.env_name = policy, str(to_serializable(maker.env))
        choose_threads(policy, torch.get_num_threads())

    def describe(self, rules: Rules) -> str:
        how = "greedy" if rules.deterministic else "sampled"
        return f"{rules.episodes} {how} episodes of {self.env_name}{self._rival}"

    def record_video(self, path: Path, rules: Rules) -> int:
        """Record the first episode, and return its number of frames."""
        self._has_recorded = True
        how = (rules.seeds.start, rules.deterministic, rules.max_steps, self._player)
        return video.record(self.policy, self._maker, path, *how)

    def play(self, rules: Rules, dataset: Path | None = None) -> list[Score]:
        """Return each episode's score, and write the episodes to `dataset` if that is given."""
        policy, maker = self.policy, self._maker
        with closing(EvaluationEnvs()) as own:
            seed_globals(rules.seeds.start, 0)
            try:
                envs = own.open(maker, policy, envs_needed(rules.episodes, self._num_envs, ranks=1))
            except BadInput as error:
                if not self._has_recorded:
                    raise
                advice = "If it can be made only once, run test without --video for the score."
                raise BadInput(f"{error}\n{advice}") from error
            env_check(policy)(envs, envs.num_envs)
            warn_if_unused(policy.wrapper_states, envs)
            with record.recording(dataset, maker, envs) if dataset else nullcontext() as recorder:
                how = (rules.seeds, rules.deterministic, rules.max_steps, maker.info_keys)
                return score_episodes(policy, envs, *how, recorder, self._player)


def _player(opponent: str | None, policy: Policy, max_items: int | None) -> tuple[MakePlayer, str]:
    """Return how the episodes are played, and the words that say against whom."""
    if not has_rivals(policy.spec):
        if opponent is not None:
            raise BadInput("--opponent needs a turn-based game with two or more players.")
        return against("self", policy), ""
    if opponent == "self":
        return against("self", policy), ", in all seats"
    if opponent in (None, "random"):
        return against("random", policy), ", in each seat in turn against a random player"
    other = load_policy(Path(str(opponent)).expanduser(), imports=True, max_items=max_items)[0]
    check_same_game(policy.spec, other.spec)
    return against(other, policy), f", in each seat in turn against {opponent}"


def _env_maker(checkpoint: dict[str, Any], arguments: list[str], datamodule_class: Any) -> tuple[EnvMaker, int]:
    """Return how to make the checkpoint's env, with the options applied, and how many to make."""
    saved = checkpoint.get("datamodule_hyper_parameters", {})
    settings = Settings({f"data.{key}": hint for key, hint in ENV_KEYS.items()})
    defaults = {"env": "<missing>", "env_kwargs": {}, "wrappers": [], "num_envs": 8, "vectorization": "sync"}
    settings.add({"data": defaults | {key: saved[key] for key in ENV_KEYS if saved.get(key)}}, "the checkpoint")
    for tree, source in read_arguments(arguments, settings.types)[0]:
        settings.add(tree, source)
    if settings.raw:
        raise BadInput("This command cannot add to a list: give the whole of --data.wrappers.")
    data = settings.tree()["data"]
    num_envs = count("data.num_envs", data.pop("num_envs"), high=MAX_ENVS)
    data["vectorization"] = choice("data.vectorization", data["vectorization"], get_args(Vectorization))

    workers = {key: saved.get(key) for key in ("start_method", "num_workers")}
    maker = EnvMaker("", {}, info_keys=check_info_keys(saved.get("info_keys")), **workers)
    if saved.get("autoreset"):  # an env from the options may declare its own mode
        maker = replace(maker, autoreset=saved["autoreset"], is_lenient=True)
    if datamodule_class and "run" in checkpoint and checkpoint.get("datamodule_class") == datamodule_class.__name__:
        # The subclass may make envs that no config can name, so only the options replace its settings.
        maker = datamodule_class(**checkpoint["run"]["config"]["data"]).env_maker
        data = {key: value for key, value in data.items() if settings.sources[f"data.{key}"] == COMMAND_LINE}
    for key in ("env", "wrappers"):
        if re.search(r"<\w+>|__main__\.", str(data.get(key))):
            problem = f"The checkpoint's data.{key} was given in Python and cannot be imported."
            raise BadInput(f"{problem} Name it with --data.{key}.")
    return replace(maker, **{key.removeprefix("env_"): value for key, value in data.items()}), num_envs
