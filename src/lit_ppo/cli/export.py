"""`export`: writing a checkpoint's policy as ONNX, or as a folder for the Hugging Face Hub."""

import re
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from lit_ppo.cli.classes import RunClasses
from lit_ppo.cli.options import output_file
from lit_ppo.cli.scoring import Scoring
from lit_ppo.runs.loading import load_policy
from lit_ppo.runs.storage.checkpoints import read_checkpoint
from lit_ppo.runs.storage.files import write_output
from lit_ppo.runs.storage.hub_folder import TRAINING_CONFIG, check_can_write, write_hub_folder
from lit_ppo.support.errors import BadInput, file_path, reading
from lit_ppo.support.imports import require
from lit_ppo.support.seeding import test_seeds
from lit_ppo.tools import hub, video
from lit_ppo.tools.export import describe, to_onnx


def export(options: Namespace, classes: RunClasses) -> int:
    if options.format == "hub":
        _export_for_hub(options, file_path("--output", options.output or "policy"), classes)
    elif options.rest:
        raise BadInput(f"{options.rest[0]} has no meaning for ONNX, since that export makes no env.")
    else:
        _export_onnx(options, output_file("--output", options.output or "policy.onnx", ".onnx"))
    return 0


def _export_onnx(options: Namespace, output: Path) -> None:
    require("onnx", "onnx", "onnxscript", "onnxruntime")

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
    print(f"Wrote {folder}, with a mean return of {sum(returns) / len(returns):.5g} over {card.episodes}.")
    print(f"To upload it: hf upload USER/NAME {folder}")


def _paths(output: Path, teams: list[str]) -> list[Path]:
    if len(teams) == 1:
        return [output]
    names = [re.sub(r"[^\w-]", "_", team) for team in teams]
    if len({name.lower() for name in names}) < len(names):
        names = [f"{name}_{index}" for index, name in enumerate(names)]
    return [output.with_stem(f"{output.stem}_{name}") for name in names]
