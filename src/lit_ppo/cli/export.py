"""Write a checkpoint's policy as ONNX, or as a folder for the Hugging Face Hub.

--format onnx writes the greedy policy, which takes raw observations and returns actions for the env. With several
teams there is a file for each, such as policy_speaker.onnx. It needs the onnx extra.

--format hub writes the weights as safetensors, the config, a video, and a model card with the score. `load_agent`
opens the folder. This format takes the --data options of `test`, and needs the hub extra.
"""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lit_ppo.cli.options import Options, output_file
from lit_ppo.runtime.storage.files import write_atomically
from lit_ppo.support.errors import BadInput, choice, file_path
from lit_ppo.support.imports import require


def export(arguments: list[str], datamodule_class: Any) -> int:
    parser = Options("export", __doc__)
    parser.add_checkpoint()
    parser.add_argument("--format", default="onnx", metavar="onnx|hub", help="What to write. (default: onnx)")
    meaning = "Where to write it. (default: policy.onnx, or the folder policy for the Hub)"
    parser.add_argument("--output", metavar="FILE.onnx|DIR", help=meaning)
    parser.add_count("--episodes", 100, "How many episodes to play for the model card's score.", high=1_000_000)
    options, rest = parser.read(arguments, others=("--data.",))
    if choice("--format", options.format, ("onnx", "hub")) == "hub":
        folder = file_path("--output", options.output or "policy")
        _export_for_hub(options.ckpt_path, folder, options.episodes, rest, datamodule_class)
    elif rest:
        raise BadInput(f"{rest[0]} has no meaning for ONNX, since that export makes no env.")
    else:
        _export_onnx(options.ckpt_path, output_file("--output", options.output or "policy.onnx", ".onnx"))
    return 0


def _export_onnx(ckpt_path: Path, output: Path) -> None:
    require("onnx", "onnx", "onnxscript", "onnxruntime")

    from lit_ppo.agent import load_policy
    from lit_ppo.tools.export import describe, to_onnx

    models = to_onnx(load_policy(ckpt_path, imports=True)[0])
    for (team, model), path in zip(models.items(), _paths(output, list(models)), strict=True):
        write_atomically(path, model.SerializeToString())
        print(f"Wrote {path}, for {team}" if team else f"Wrote {path}", describe(model), sep="\n")


def _export_for_hub(
    ckpt_path: Path, folder: Path, episodes: int, env_options: list[str], datamodule_class: Any
) -> None:
    require("hub", "safetensors", "imageio_ffmpeg")

    from lit_ppo.cli.scoring import Rules, Scoring
    from lit_ppo.runtime.storage.checkpoints import read_checkpoint
    from lit_ppo.runtime.storage.damage import reading
    from lit_ppo.runtime.storage.hub_folder import check_can_write, write_hub_folder
    from lit_ppo.tools import hub, video

    check_can_write(folder, [hub.CARD, hub.TRAINING_CONFIG, hub.VIDEO])
    video.prepare()
    with TemporaryDirectory() as scratch:
        checkpoint = read_checkpoint(ckpt_path)
        # As in the run's own evaluation, since some policies, such as a poker player's, are only good when sampled.
        evaluation = checkpoint.get("run", {}).get("config", {}).get("evaluation", {})
        rules = Rules(episodes, 0, evaluation.get("deterministic", True), evaluation.get("max_steps"))
        opponent = "self" if evaluation.get("opponent") == "self" else None
        scoring = Scoring(ckpt_path, env_options, datamodule_class, opponent)
        returns = [score.stats["return"] for score in scoring.play(rules)]
        try:
            scoring.record_video(path := Path(scratch, hub.VIDEO), rules)
            videos = {hub.VIDEO: path.read_bytes()}
        except BadInput as error:  # many envs cannot render, and their policies can be shared all the same
            print(f"There is no video, since the env could not be recorded: {error}")
            videos = {}
    how = {
        "deterministic": None if rules.deterministic else "false",
        "max_steps": rules.max_steps,
        "opponent": opponent,
    }
    test_options = [f"--{name}={value}" for name, value in how.items() if value]
    card = hub.Card(scoring.env_name, scoring.describe(rules), returns, bool(videos), env_options, test_options)
    with reading(ckpt_path):
        entries, texts = hub.policy_entries(checkpoint), hub.text_files(checkpoint, card)
    (folder / hub.VIDEO).unlink(missing_ok=True)  # the video of an earlier export would show another policy
    write_hub_folder(folder, entries, texts | videos)
    print(f"Wrote {folder}, with a mean return of {sum(returns) / len(returns):.5g} over {card.episodes}.")
    print(f"To upload it: hf upload USER/NAME {folder}")


def _paths(output: Path, teams: list[str]) -> list[Path]:
    if len(teams) == 1:
        return [output]
    names = [re.sub(r"[^\w-]", "_", team) for team in teams]
    if len({name.lower() for name in names}) < len(names):
        names = [f"{name}_{index}" for index, name in enumerate(names)]
    return [output.with_stem(f"{output.stem}_{name}") for name in names]
