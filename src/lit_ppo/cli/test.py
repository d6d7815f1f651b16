"""Score a checkpoint on episodes whose seeds no training or evaluation uses.

By default it uses the env that the policy was trained on. To change the env, give --data.env, --data.env_kwargs,
--data.wrappers, --data.num_envs or --data.vectorization, as in `fit`.
"""

from typing import TYPE_CHECKING, Any

from lit_ppo.cli.options import Options

if TYPE_CHECKING:
    from lit_ppo.rollout.evaluation import Score


def test(arguments: list[str], datamodule_class: Any) -> int:
    parser = Options("test", __doc__)
    parser.add_checkpoint()
    parser.add_count("--episodes", 100, "How many episodes to play.", high=1_000_000)
    parser.add_rules()
    parser.add_output("--video", ".mp4", "Also record a video of one episode. This needs the video extra.")
    meaning = "Also write the episodes as a Minari dataset. This needs the minari extra."
    parser.add_path("--record", metavar="DIR", help=meaning)
    parser.add_count("--seed", 0, "The seed for the episodes. Every checkpoint gets the same ones.", low=0)
    meaning = "Who controls the other players in a turn-based game. FILE is a checkpoint. (default: the run's)"
    parser.add_argument("--opponent", metavar="random|self|FILE", help=meaning)
    options, rest = parser.read(arguments, others=("--data.",))

    from lit_ppo.cli.scoring import Scoring
    from lit_ppo.runs.storage.outputs import write_output
    from lit_ppo.support.seeding import test_seeds
    from lit_ppo.tools import record, video

    if options.video:
        video.prepare()
    changes = {"deterministic": options.deterministic, "max_steps": options.max_steps}
    scoring = Scoring(options.ckpt_path, rest, datamodule_class, options.trust, options.opponent, **changes)
    seeds = test_seeds(options.seed, options.episodes)
    if options.record:
        record.check(options.record, scoring.policy)
    if options.video:
        recorded = scoring.record_video(seeds)
        write_output(options.video, recorded.content)
        print(f"Wrote {recorded.frames:,} frames to {options.video}")
    scores = scoring.play(seeds, options.record)
    print(scoring.describe(options.episodes))
    print(_summary(scores))
    if options.record:
        print(f"Wrote them to {options.record}")
    return 0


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
