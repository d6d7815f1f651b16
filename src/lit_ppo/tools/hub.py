"""What goes into a folder for the Hugging Face Hub: the model card, the config and the policy."""

import re
import shlex
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from lit_ppo.agent import custom_parts
from lit_ppo.runtime.storage.checkpoints import config_of
from lit_ppo.support.errors import printable
from lit_ppo.support.markup import markdown_table, markdown_text
from lit_ppo.support.yaml_files import to_yaml
from lit_ppo.tools.report.intervals import estimate, mean

CARD, TRAINING_CONFIG, VIDEO = "README.md", "config.yaml", "replay.mp4"  # the Hub plays a video of that name
KEPT_ENTRIES = ("format_version", "model_class", "datamodule_class", "datamodule_hyper_parameters", "policy")

BODY = """# PPO on {env} with lit_ppo

{table}

The score is the mean return of {episodes}, with a 95% bootstrap interval over the episodes.
No training used their seeds.
{video}
## Using it

With this repository downloaded to FOLDER, and lit_ppo installed with its hub extra:

```python
from lit_ppo import load_agent

agent = load_agent("FOLDER"{trust})
agent.reset()  # at the start of each episode
action = agent.act(observation, info{sampled})
```
{custom}
To score it again:

    {test}

To train it again{classes}:

    {fit}
"""


@dataclass
class Card:
    env: str
    episodes: str  # how many, and how they were played
    returns: list[float]
    has_video: bool
    env_options: list[str]  # where the env differs from the checkpoint's
    test_options: list[str]  # where the episodes were not played as `test` does by default


def policy_entries(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return what acting and scoring need, without the optimiser, the replay or the run's own paths."""
    entries = {key: checkpoint[key] for key in KEPT_ENTRIES if key in checkpoint}
    entries["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if key.startswith("policy.")}
    return entries | ({"run": {"config": {"data": config_of(checkpoint)["data"]}}} if "run" in checkpoint else {})


def text_files(checkpoint: dict[str, Any], card: Card) -> dict[str, bytes]:
    config = {key: value for key, value in config_of(checkpoint).items() if key not in ("run_dir", "wandb")}
    if "trainer" in config:
        config["trainer"] = {key: value for key, value in config["trainer"].items() if key != "default_root_dir"}
    text = f"---\n{_metadata(card)}---\n\n{_body(checkpoint, config, card)}"
    return {CARD: text.encode(), TRAINING_CONFIG: to_yaml(config).encode()}


def _metadata(card: Card) -> str:
    """Return the card's header, with the names that the Hub's reinforcement learning pages look for."""
    env, task = printable(card.env), "reinforcement-learning"
    score = f"{np.mean(card.returns):.6g} +/- {np.std(card.returns):.6g}"
    result = {
        "task": {"type": task, "name": task},
        "dataset": {"type": env, "name": env},
        "metrics": [{"type": "mean_reward", "name": "mean_reward", "value": score, "verified": False}],
    }
    tags = [task, f"deep-{task}", "ppo", *([env] if re.fullmatch(r"[\w./:-]+", env) else [])]
    metadata = {"library_name": "lit_ppo", "pipeline_tag": task, "tags": tags}
    return yaml.safe_dump(metadata | {"model-index": [{"name": "PPO", "results": [result]}]}, sort_keys=False)


def _body(checkpoint: dict[str, Any], config: dict[str, Any], card: Card) -> str:
    steps = checkpoint.get("data", {}).get("history", {}).get("env_steps")
    row = [card.env, str(estimate(np.array(card.returns), mean)), "" if steps is None else f"{steps:,}"]
    table = [["Env", "Score", "Steps trained", "Seed"], [*row, str(config.get("seed_everything", ""))]]
    custom = markdown_text(", ".join(custom_parts(checkpoint["policy"]["network"]).values()))
    own = [checkpoint["model_class"], checkpoint.get("datamodule_class", "RolloutDataModule")]
    classes = markdown_text(" and ".join(name for name in own if name not in ("PPO", "RolloutDataModule")))
    test = ["test", "--ckpt_path", "FOLDER", "--episodes", str(len(card.returns)), *card.test_options]
    fit = ["fit", "--config", f"FOLDER/{TRAINING_CONFIG}"]
    commands = (printable(f"python -m lit_ppo {shlex.join(words + card.env_options)}") for words in (test, fit))
    return BODY.format(
        env=markdown_text(card.env),
        table=markdown_table(table),
        episodes=markdown_text(card.episodes),
        video=f"\n[{VIDEO}]({VIDEO}) shows one of them.\n" if card.has_video else "",
        sampled=", deterministic=False" if "--deterministic=false" in card.test_options else "",
        trust=", trust=True" if custom else "",
        custom=f"\nThat imports {custom}, which is not in this repository.\n" if custom else "",
        classes=f", through a script that gives lit_ppo's `main` {classes}" if classes else "",
        **dict(zip(("test", "fit"), commands, strict=True)),
    )
