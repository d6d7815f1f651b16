"""Write a checkpoint's policy as ONNX, or as a folder for the Hugging Face Hub.

--format onnx writes a graph that takes raw observations and returns actions for the env, greedy or sampled as in the
run's evaluations. With several teams there is a file for each, such as policy_speaker.onnx. It needs the onnx extra.

--format hub writes the weights as safetensors, the config, a video, and a model card with the score. `load_agent`
opens the folder. This format takes the --data options of `test`, and needs the hub extra.
"""

import re
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lit_ppo.cli.options import Options, output_file
from lit_ppo.runs.storage.outputs import write_output
from lit_ppo.support.errors import BadInput, choice, file_path
from lit_ppo.support.imports import require


def export(arguments: list[str], datamodule_class: Any) -> int:
    parser = Options("export", __doc__)
    parser.add_checkpoint()
    parser.add_argument("--format", default="onnx", metavar="onnx|hub", help="What to write. (default: onnx)")
    meaning = "Where to write it. (default: policy.onnx, or the folder policy for the Hub)"
    parser.add_argument("--output", metavar="FILE.onnx|DIR", help=meaning)
    parser.add_count("--episodes", 100, "How many episodes to play for the model card's score.", high=1_000_000)
    parser.add_rules()
    meaning = "Write the ONNX graph although it lacks a wrapper's state, since you apply that wrapper yourself."
    parser.add_argument("--wrapped", action="store_true", help=meaning)
    options, rest = parser.read(arguments, others=("--data.",))
    if choice("--format", options.format, ("onnx", "hub")) == "hub":
        folder = file_path("--output", options.output or "policy")
        _export_for_hub(options, folder, rest, datamodule_class)
    elif rest:
        raise BadInput(f"{rest[0]} has no meaning for ONNX, since that export makes no env.")
    else:
        _export_onnx(options, output_file("--output", options.output or "policy.onnx", ".onnx"))
    return 0


def _export_onnx(options: Namespace, output: Path) -> None:
    require("onnx", "onnx", "onnxscript", "onnxruntime")

    from lit_ppo.runs.loading import load_policy
    from lit_ppo.tools.export import describe, to_onnx

    policy = load_policy(options.ckpt_path, options.trust)[0]
    if (needed := policy.env_notes.wrappers_needed) and not options.wrapped:
        raise BadInput(
            f"The policy needs the wrapper {' and '.join(needed)}, whose state a graph cannot hold. "
            "Train with model.normalize_observations in its place, or use load_agent(path, env=env).\n"
            "To apply the wrapper and its state yourself, give --wrapped."
        )
    policy.follow(policy.rules.but(deterministic=options.deterministic))
    models = to_onnx(policy)
    for (team, model), path in zip(models.items(), _paths(output, list(models)), strict=True):
        write_output(path, model.SerializeToString())
        print(f"Wrote {path}, for {team}" if team else f"Wrote {path}", describe(model), sep="\n")
    if not policy.rules.deterministic:
        print("It samples its actions.")


def _export_for_hub(options: Namespace, folder: Path, env_options: list[str], datamodule_class: Any) -> None:
    require("hub", "safetensors", "imageio_ffmpeg")
    from lit_ppo.cli.scoring import Scoring
    from lit_ppo.runs.storage.checkpoints import read_checkpoint
    from lit_ppo.runs.storage.damage import reading
    from lit_ppo.runs.storage.hub_folder import TRAINING_CONFIG, check_can_write, write_hub_folder
    from lit_ppo.support.seeding import test_seeds
    from lit_ppo.tools import hub, video

    check_can_write(folder, [hub.CARD, TRAINING_CONFIG, hub.VIDEO])
    video.prepare()
    checkpoint, seeds = read_checkpoint(options.ckpt_path, options.trust), test_seeds(0, options.episodes)
    changes = {"deterministic": options.deterministic, "max_steps": options.max_steps}
    scoring = Scoring(options.ckpt_path, env_options, datamodule_class, options.trust, **changes)
    checkpoint["policy"]["rules"] = asdict(scoring.rules)
    returns = [score.stats["return"] for score in scoring.play(seeds)]
    try:
        videos = {hub.VIDEO: scoring.record_video(seeds).content}
    except BadInput as error:  # many envs cannot render, and their policies can be shared all the same
        print(f"There is no video, since the env could not be recorded: {error}")
        videos = {}
    card = hub.Card(scoring.env_name, scoring.describe(options.episodes), returns, bool(videos), env_options)
    with reading(options.ckpt_path):
        entries, texts = hub.policy_entries(checkpoint), hub.text_files(checkpoint, card)
    write_hub_folder(folder, entries, texts | videos)
    if not videos:  # that of an earlier export would show another policy
        (folder / hub.VIDEO).unlink(missing_ok=True)
    print(f"Wrote {folder}, with a mean return of {sum(returns) / len(returns):.5g} over {card.episodes}.")
    print(f"To upload it: hf upload USER/NAME {folder}")


def _paths(output: Path, teams: list[str]) -> list[Path]:
    if len(teams) == 1:
        return [output]
    names = [re.sub(r"[^\w-]", "_", team) for team in teams]
    if len({name.lower() for name in names}) < len(names):
        names = [f"{name}_{index}" for index, name in enumerate(names)]
    return [output.with_stem(f"{output.stem}_{name}") for name in names]
