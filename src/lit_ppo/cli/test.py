"""Score a checkpoint on episodes whose seeds no training or evaluation uses.

The env is the one it was trained on. --data.env, --data.env_kwargs, --data.wrappers, --data.num_envs and
--data.vectorization change that, as in `fit`.
"""

import re
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from lit_ppo.cli.options import Options
from lit_ppo.cli.settings import COMMAND_LINE, Settings, read_arguments
from lit_ppo.support.errors import BadInput, choice, count

if TYPE_CHECKING:
    from lit_ppo.envs.make import EnvMaker
    from lit_ppo.networks.policy import Policy
    from lit_ppo.rollout.evaluation import MakePlayer, Score

ENV_KEYS = {
    "env": str,
    "env_kwargs": dict,
    "wrappers": list[str | dict],
    "num_envs": int,
    "vectorization": str,
    "max_items": int | None,
}


def test(arguments: list[str], datamodule_class: Any) -> int:
    parser = Options("test", __doc__)
    parser.add_checkpoint()
    parser.add_count("--episodes", 100, "how many to play", high=1_000_000)
    parser.add_bool("--deterministic", True, "take the likeliest action rather than a sampled one")
    parser.add_output("--video", ".mp4", "also record an episode; needs the video extra")
    parser.add_path(
        "--record", metavar="DIR", help="also write the episodes as a Minari dataset; needs the minari extra"
    )
    parser.add_count("--seed", 0, "chooses the episodes, which are the same for every checkpoint", low=0)
    parser.add_count("--max_steps", 100_000, "where an endless episode is cut; sooner, as in evaluation, if not given")
    parser.add_argument(
        "--opponent",
        metavar="random|self|FILE",
        help="who takes the other seats of a turn-based game; random by default",
    )
    parser.set_defaults(max_steps=None)
    options, rest = parser.read(arguments, others=("--data.",))

    import torch

    from lit_ppo.agent import load_policy
    from lit_ppo.envs.wrapper_state import warn_if_unused
    from lit_ppo.rollout.evaluation import score_episodes
    from lit_ppo.rollout.evaluation_envs import EvaluationEnvs, envs_needed
    from lit_ppo.runtime.building import env_check
    from lit_ppo.runtime.threads import choose_threads
    from lit_ppo.support.seeding import seed_globals, test_seeds
    from lit_ppo.support.serialization import to_serializable
    from lit_ppo.tools import record, video

    if options.video:
        video.prepare()
    policy, checkpoint = load_policy(options.ckpt_path.expanduser(), imports=True)
    if options.record:
        record.check(options.record, policy)
    maker, num_envs = _env_maker(checkpoint, rest, datamodule_class)
    if maker.max_items is not None:  # an option may have changed it
        policy, _ = load_policy(options.ckpt_path.expanduser(), imports=True, max_items=maker.max_items)
    player, rival = _player(options.opponent, policy, maker.max_items)
    maker = replace(maker, with_state=getattr(policy.spec, "method", "ippo") != "ippo")
    if any(word.startswith(("--data.env", "--data.wrappers")) for word in rest):
        policy.longest_episode = None  # another env's episodes may be longer
    seeds, rules = test_seeds(options.seed, options.episodes), (options.deterministic, options.max_steps)
    choose_threads(policy, torch.get_num_threads())
    if options.video:
        frames = video.record(policy, maker, options.video, seeds.start, *rules, player)
        print(f"Wrote {frames:,} frames to {options.video}")
    with closing(EvaluationEnvs()) as own:
        seed_globals(seeds.start, 0)
        try:
            envs = own.open(maker, policy, envs_needed(len(seeds), num_envs, ranks=1))
        except BadInput as error:
            if not options.video:
                raise
            raise BadInput(f"{error}\nIf it can be made only once, run test without --video for the score.") from error
        env_check(policy)(envs, envs.num_envs)
        warn_if_unused(policy.wrapper_states, envs)
        with record.recording(options.record, maker, envs) if options.record else nullcontext() as recorder:
            scores = score_episodes(policy, envs, seeds, *rules, maker.info_keys, recorder, player)
    how = "greedy" if options.deterministic else "sampled"
    print(f"{len(scores)} {how} episodes of {to_serializable(maker.env)}{rival}")
    print(_summary(scores))
    if options.record:
        print(f"Wrote them to {options.record}")
    return 0


def _player(opponent: str | None, policy: "Policy", max_items: int | None) -> "tuple[MakePlayer, str]":
    """Return how the episodes are played, and the words that say against whom."""
    from lit_ppo.agent import load_policy
    from lit_ppo.multiagent.turns.match import against, check_same_game, has_rivals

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


def _env_maker(checkpoint: dict[str, Any], arguments: list[str], datamodule_class: Any) -> "tuple[EnvMaker, int]":
    """Return how to make the checkpoint's env, with the options applied, and how many to make."""
    from lit_ppo.envs.infos import check_info_keys
    from lit_ppo.envs.make import MAX_ENVS, EnvMaker, Vectorization

    saved = checkpoint.get("datamodule_hyper_parameters", {})
    settings = Settings({f"data.{key}": hint for key, hint in ENV_KEYS.items()})
    defaults = {"env": "<missing>", "env_kwargs": {}, "wrappers": [], "num_envs": 8, "vectorization": "sync"}
    settings.add({"data": defaults | {key: saved[key] for key in ENV_KEYS if saved.get(key)}}, "the checkpoint")
    for tree, source in read_arguments(arguments, settings.types)[0]:
        settings.add(tree, source)
    if settings.raw:
        raise BadInput("test cannot add to a list: give the whole of --data.wrappers.")
    data = settings.tree()["data"]
    num_envs = count("data.num_envs", data.pop("num_envs"), high=MAX_ENVS)
    data["vectorization"] = choice("data.vectorization", data["vectorization"], get_args(Vectorization))

    workers = {key: saved.get(key) for key in ("start_method", "num_workers")}
    maker = EnvMaker("", {}, info_keys=check_info_keys(saved.get("info_keys")), **workers)
    if saved.get("autoreset"):  # another env may well declare its own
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


def _summary(scores: "list[Score]") -> str:
    import numpy as np

    from lit_ppo.tools.report.intervals import estimate, mean

    names = list(dict.fromkeys(name for score in scores for name in score.stats))
    names.sort(key=lambda name: not name.startswith("return"))
    # An episode that reports no success counts as a failure, as in training.
    columns = {name: [own.stats.get(name, 0.0) for own in scores if name in {*own.stats, "success"}] for name in names}
    if not any(columns["cost"]):
        del columns["cost"]
    width, lines = max(map(len, columns)), []
    for name, values in columns.items():
        value, low, high = estimate(np.array(values, float), mean)
        interval = f" (95% confidence interval {low:.5g} to {high:.5g})" if len(values) > 1 else ""
        lines.append(f"  {name:{width}}  mean {value:.5g}{interval}, min {min(values):.5g}, max {max(values):.5g}")
    if cut := [score.stats["length"] for score in scores if not score.ended]:
        lines.append(f"{len(cut)} of them were cut at --max_steps {max(cut)}; their return so far counts.")
    return "\n".join(lines)
