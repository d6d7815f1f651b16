"""`test` and `export`. A test, a model card and a search's finalists play a checkpoint's policy the same way."""

import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from lit_ppo.cli.classes import RunClasses, argument_types
from lit_ppo.cli.options import GRAPH_SUFFIXES, output_file
from lit_ppo.cli.spelling import dataclass_in
from lit_ppo.cli.stacking import COMMAND_LINE, ConfigLayer, Settings, read_arguments
from lit_ppo.envs.infos import check_info_keys
from lit_ppo.envs.make import MAX_ENVS, EnvMaker, Vectorization
from lit_ppo.envs.tasks import Task, check_not_replaced, read_tasks
from lit_ppo.rollout.evaluation import EvaluationEnvs, Score, envs_needed, most_envs, pool_tasks, score_episodes
from lit_ppo.runs.building import check_wrappers, env_check, make_referee
from lit_ppo.runs.loading import load_policy
from lit_ppo.runs.storage.checkpoints import read_checkpoint
from lit_ppo.runs.storage.files import write_output
from lit_ppo.runs.storage.hub_folder import TRAINING_CONFIG, check_can_write, write_hub_folder
from lit_ppo.runs.storage.provenance import env_name
from lit_ppo.runs.storage.trust import check_trusted
from lit_ppo.runs.threads import choose_threads
from lit_ppo.support.errors import BadInput, check_not_blanked, choice, count, file_path, reading, section
from lit_ppo.support.imports import require
from lit_ppo.support.seeding import seed_globals, test_seeds
from lit_ppo.support.sharing import blanked_keys, without_blanked_credentials
from lit_ppo.support.trees import to_serializable
from lit_ppo.tools import hub, record, video
from lit_ppo.tools.export import export_policy
from lit_ppo.tools.report.intervals import estimate, mean

ENV_OPTIONS = {
    "env": str,
    "env_kwargs": dict,
    "wrappers": list[str | dict],
    "num_envs": int,
    "vectorization": str,
    "max_items": int | None,
    "tasks": dict | None,
}
IMPORTED_KEYS = ("env", "wrappers", "tasks")  # these name what is imported


def test(options: Namespace, classes: RunClasses) -> int:
    if options.video:
        video.prepare()
    changes = {"deterministic": options.deterministic, "max_steps": options.max_steps}
    scoring = Scoring(options.ckpt_path, options.rest, classes, options.trust, options.opponent, **changes)
    seeds = test_seeds(options.seed, options.episodes)
    if options.record:
        record.check(options.record, scoring.policy)
    if options.video:
        recorded = scoring.record_video(seeds)
        write_output(options.video, recorded.content)
        print(f"Wrote {recorded.frames:,} frames to {options.video}")
    scores = scoring.play(seeds, options.record)
    print(scoring.describe(options.episodes), *_summary(scores), sep="\n")
    if options.record:
        print(f"Wrote them to {options.record}")
    return 0


def _summary(scores: list[Score]) -> Iterator[str]:
    names = list(dict.fromkeys(name for score in scores for name in score.stats))
    names.sort(key=lambda name: not name.startswith("return"))
    # An episode that reports no success counts as a failure, as in training.
    episodes = [score.stats for score in scores]
    columns = {name: [stats.get(name, 0.0) for stats in episodes if name in {*stats, "success"}] for name in names}
    if not any(columns["cost"]):
        columns = {name: values for name, values in columns.items() if any(values) or name.split("/")[0] != "cost"}
    width = max(map(len, columns))
    for name, values in columns.items():
        value, low, high = estimate(np.array(values, float), mean)
        interval = f" (95% confidence interval {low:.5g} to {high:.5g})" if len(values) > 1 else ""
        yield f"  {name:{width}}  mean {value:.5g}{interval}, min {min(values):.5g}, max {max(values):.5g}"
    if cut := sum(not score.ended for score in scores):
        longest = max(max(values) for name, values in columns.items() if name.split("/")[0] == "length")
        yield f"{cut} of them were cut at --max_steps {longest:.0f}; their return so far counts."


def export(options: Namespace, classes: RunClasses) -> int:
    if options.format == "hub":
        _export_for_hub(options, file_path("--output", options.output or "policy"), classes)
    elif options.rest:
        raise BadInput(f"{options.rest[0]} has no meaning for {options.format}, since that export makes no env.")
    else:
        suffixes = GRAPH_SUFFIXES[options.format]
        _export_graphs(options, output_file("--output", options.output or f"policy{suffixes[0]}", *suffixes))
    return 0


def _export_graphs(options: Namespace, output: Path) -> None:
    if options.format == "onnx":
        require("onnx", "onnx", "onnxscript", "onnxruntime")

    policy = load_policy(options.ckpt_path, options.trust)[0]
    if (needed := policy.env_notes.wrappers_needed) and not options.wrapped:
        raise BadInput(
            f"The policy needs the wrapper {' and '.join(needed)}, whose state a graph cannot hold. "
            "Train with model.normalize_observations in its place, or use load_agent(path, env=env).\n"
            "To apply the wrapper and its state yourself, give --wrapped."
        )
    policy.follow(policy.rules.but(deterministic=options.deterministic))
    files = export_policy(policy, options.format)
    for (team, file), path in zip(files.items(), _paths(output, list(files)), strict=True):
        write_output(path, file.content)
        print(f"Wrote {path}, for {team}" if team else f"Wrote {path}", file.description, sep="\n")
    if not policy.rules.deterministic:
        print("It samples its actions.")


def _export_for_hub(options: Namespace, folder: Path, classes: RunClasses) -> None:
    require("hub", "safetensors", "imageio_ffmpeg")

    check_can_write(folder, [hub.CARD, TRAINING_CONFIG, hub.VIDEO])
    video.prepare()
    checkpoint = read_checkpoint(options.ckpt_path, options.trust)
    seeds = test_seeds(0, options.episodes)
    changes = {"deterministic": options.deterministic, "max_steps": options.max_steps}
    scoring = Scoring(options.ckpt_path, options.rest, classes, options.trust, **changes)
    checkpoint["policy"]["rules"] = asdict(scoring.rules)
    returns = [score.stats["return"] for score in scoring.play(seeds)]
    try:
        videos = {hub.VIDEO: scoring.record_video(seeds).content}
    except BadInput as error:  # many envs cannot render, and their policies can be shared all the same
        print(f"There is no video, since the env could not be recorded: {error}")
        videos = {}
    card = hub.Card(scoring.env_name, scoring.describe(options.episodes), returns, bool(videos), options.rest)
    with reading(options.ckpt_path):
        entries = hub.policy_entries(checkpoint)
        texts = hub.text_files(checkpoint, card)
    write_hub_folder(folder, entries, texts | videos)
    if not videos:  # that of an earlier export would show another policy
        (folder / hub.VIDEO).unlink(missing_ok=True)
    print(f"Wrote {folder}, with a mean return of {np.mean(returns):.5g} over {card.episodes}.")
    print(f"To upload it: hf upload USER/NAME {folder}")


def _paths(output: Path, teams: list[str]) -> list[Path]:
    if len(teams) == 1:
        return [output]
    names = [re.sub(r"[^\w-]", "_", team) for team in teams]
    if len({name.lower() for name in names}) < len(names):
        names = [f"{name}_{index}" for index, name in enumerate(names)]
    return [output.with_stem(f"{output.stem}_{name}") for name in names]


class Scoring:
    """A checkpoint's policy, and the env that it was trained on, as changed by the --data options.

    Args:
        opponent: `random`, `self` or a checkpoint.
        changes: To the policy's rules. `deterministic` applies to the opponent too. None changes nothing.
    """

    def __init__(
        self,
        path: Path,
        env_options: list[str],
        classes: RunClasses,
        trust: bool,
        opponent: str | None = None,
        **changes: bool | int | str | None,
    ) -> None:
        policy, checkpoint = load_policy(path, trust)
        maker, self._num_envs = _env_maker(path, checkpoint, env_options, classes, trust)
        if maker.max_items is not None:  # an option may have changed it
            policy, _ = load_policy(path, trust, maker.max_items)
        if opponent is not None and not make_referee(policy).takes_opponent:
            raise BadInput("--opponent needs a turn-based game with two or more players.")
        self.rules = policy.rules.but(**changes, opponent=opponent)
        other = None
        if opponent not in (None, "random", "self"):
            other = load_policy(Path(str(opponent)).expanduser(), trust, maker.max_items)[0]
            other.follow(other.rules.but(deterministic=changes.get("deterministic")))
        self._referee = make_referee(policy, self.rules, other)
        self._maker = replace(maker, with_state=policy.needs_env_state, is_for_scoring=True)
        self._has_recorded = False
        self.policy = policy
        self.env_name = env_name(to_serializable({"env": maker.env, "tasks": maker.tasks}), "")
        choose_threads(policy, torch.get_num_threads())

    def describe(self, episodes: int) -> str:
        how = "greedy" if self.rules.deterministic else "sampled"
        tasks = f", on each of the tasks {', '.join(self._maker.tasks)}" if self._maker.tasks else ""
        return f"{episodes} {how} episodes of {self.env_name}{self._referee.describe()}{tasks}"

    def record_video(self, seeds: range) -> video.Video:
        """Record the first episode."""
        self._has_recorded = True
        return video.record(self._referee, self._maker, seeds.start)

    def play(self, seeds: range, dataset: Path | None = None) -> list[Score]:
        """Return each episode's score, and write the episodes to `dataset` if that is given."""
        if dataset and len(self._maker.tasks) > 1:
            raise BadInput("--record takes one task. Turn each of the others off, as in --data.tasks.NAME null.")
        scores = {name: self._play_task(maker, seeds, dataset) for name, maker in self._maker.by_task().items()}
        return pool_tasks(scores, self._maker.tasks)

    def _play_task(self, maker: EnvMaker, seeds: range, dataset: Path | None) -> list[Score]:
        with closing(EvaluationEnvs()) as opened:
            seed_globals(seeds.start, 0)
            try:
                envs = opened.open(maker, self.policy, envs_needed(len(seeds), self._num_envs, ranks=1))
            except BadInput as error:
                if not self._has_recorded:
                    raise
                raise BadInput(
                    f"{error}\nIf it can be made only once, run test without --video for the score."
                ) from error
            env_check(self.policy)(envs, envs.num_envs)
            check_wrappers(self.policy, envs)
            with record.recording(dataset, maker, envs) if dataset else nullcontext() as recorder:
                scores = score_episodes(self._referee, envs, seeds, maker.info_keys, recorder)
                self._check_horizon(scores)
        return scores

    def _check_horizon(self, scores: list[Score]) -> None:
        horizon = int(scores[0].stats["length"])
        longest = self.policy.env_notes.longest_episode or 0
        if not self.rules.max_steps and longest > horizon and not any(score.ended for score in scores):
            raise BadInput(
                f"Episodes lasted up to {longest:,} steps in training, and the default limit of {horizon:,} cut all of "
                "these. Give --max_steps, the steps that the score should cover."
            )


def _env_maker(
    path: Path,
    checkpoint: dict[str, Any],
    arguments: list[str],
    classes: RunClasses,
    trust: bool,
) -> tuple[EnvMaker, int]:
    """Return how to make the checkpoint's env, with the options applied, and how many may be made."""
    saved = without_blanked_credentials(checkpoint.get("datamodule_hyper_parameters", {}))
    types = {f"data.{key}": hint for key, hint in ENV_OPTIONS.items()}
    defaults = {"env": "<missing>", "env_kwargs": {}, "wrappers": [], "num_envs": 8, "vectorization": "sync"}
    trained_on = ConfigLayer(
        {"data": defaults | {key: saved[key] for key in ENV_OPTIONS if saved.get(key)}}, "the checkpoint"
    )
    options = read_arguments(arguments, types)[0]
    settings = Settings(types, [trained_on, *options])
    if settings.raw:
        raise BadInput("This command cannot add to a list: give the whole of --data.wrappers.")
    data = settings.tree()["data"]
    num_envs = count("data.num_envs", data.pop("num_envs"), high=MAX_ENVS)
    data["vectorization"] = choice("data.vectorization", data["vectorization"], get_args(Vectorization))

    maker = EnvMaker(
        "",
        {},
        info_keys=check_info_keys(saved.get("info_keys")),
        mask_source=saved.get("action_mask"),
        **{key: saved.get(key) for key in ("start_method", "num_workers", "time_outs")},
    )
    if saved.get("autoreset"):  # an env from the options may declare its own mode
        maker = replace(maker, autoreset=saved["autoreset"], is_lenient=True)
    is_given = {key: settings.sources.get(f"data.{key}") == COMMAND_LINE for key in data}
    stored = {key: value for key, value in data.items() if not is_given[key]}
    subclass = classes.datamodule_subclass
    is_subclass = subclass and "run" in checkpoint and checkpoint.get("datamodule_class") == subclass.__name__
    if is_subclass:
        # The subclass may make envs that no config can name, so only the options replace its settings.
        run = checkpoint["run"]
        stored = without_blanked_credentials((run["config"] | run.get("arguments", {}))["data"])
        data = {key: value for key, value in data.items() if is_given[key]}
    for key in IMPORTED_KEYS:
        if re.search(r"<\w+>|__main__\.", str(data.get(key))) and not any(blanked_keys(data.get(key))):
            raise BadInput(
                f"The checkpoint's data.{key} was given in Python and cannot be imported. Name it with --data.{key}."
            )
    check_not_blanked(path, {"data": data})
    if not trust:
        check_trusted(path, {"data": {key: stored[key] for key in IMPORTED_KEYS if key in stored}})
        if is_given.get("tasks") and data["tasks"]:  # an option is merged into the stored tasks
            names = [name for name, task in data["tasks"].items() if task is not None]
            check_trusted(path, {"data": {"tasks": {name: (saved.get("tasks") or {}).get(name) for name in names}}})
    if is_subclass:
        for name, hint in argument_types(classes.datamodule).items():
            if name in stored and (cls := dataclass_in(hint)):
                stored[name] = section(f"data.{name}", cls, stored[name])
        maker = classes.datamodule(**stored).env_maker
    if "tasks" in data:
        data["tasks"] = read_tasks("data.tasks", data["tasks"])
    maker = replace(maker, **{key.removeprefix("env_"): value for key, value in data.items()})
    asked = Settings(types, options).tree().get("data", {})
    change = Task(*map(asked.get, ("env", "env_kwargs", "wrappers")))
    check_not_replaced("--data", change, maker.tasks, "Add --data.tasks null to test without them.")
    is_count_given = settings.sources.get("data.num_envs") == COMMAND_LINE
    return maker, num_envs if is_count_given else most_envs(maker, num_envs)
