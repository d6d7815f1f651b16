"""What goes into a folder for the Hugging Face Hub: the model card, the config and the policy."""

import re
import shlex
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from lit_ppo.envs.make import ENV_KEYS
from lit_ppo.runs.storage.checkpoints import config_of, with_shareable_settings
from lit_ppo.runs.storage.hub_folder import TRAINING_CONFIG
from lit_ppo.runs.storage.trust import untrusted
from lit_ppo.runs.storage.yaml_files import to_yaml
from lit_ppo.support.errors import printable
from lit_ppo.support.sharing import blanked_keys, shareable
from lit_ppo.tools.report.intervals import estimate, mean
from lit_ppo.tools.report.markup import markdown_table, markdown_text

CARD, VIDEO = "README.md", "replay.mp4"  # the Hub plays a video of that name
KEPT_ENTRIES = ("format_version", "model_class", "datamodule_class", "datamodule_hyper_parameters", "policy")

LOCAL_OPTIONS = ("default_root_dir", "logger")  # of the Trainer

BODY = """# PPO on {env} with lit_ppo

{table}

The score is the mean return of {episodes}, with a 95% bootstrap interval over the episodes.
No training used their seeds.
{video}
## Using it

With this repository downloaded to FOLDER, and lit_ppo installed with its hub extra:

```python
from lit_ppo import load_agent

agent = load_agent("FOLDER"{env_argument})
agent.reset()  # at the start of each episode
action = agent.act(observation, info)
```
{custom}{blanked}
To score it again:

    python -m lit_ppo test --ckpt_path FOLDER {test}

To train it again{classes}:

    python -m lit_ppo fit --config {fit}
"""
CUSTOM = """
It names {}, which is not in this repository. To run code that you have read and trust, pass `trust=True` or `--trust`.
"""
BLANKED = """
These settings held a secret or a path, and are blanked, so give your own: {}.
"""


@dataclass
class Card:
    env: str
    episodes: str  # how many, and how they were played
    returns: list[float]
    has_video: bool
    env_options: list[str]  # where the env differs from the checkpoint's

    def __post_init__(self) -> None:
        self.env, self.episodes, self.env_options = shareable([self.env, self.episodes, self.env_options])


def policy_entries(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return what acting and scoring need, without the optimiser, the replay or the run's own paths."""
    entries = {key: checkpoint[key] for key in KEPT_ENTRIES if key in checkpoint}
    entries["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if key.startswith("policy.")}
    entries["buffers"] = [name for name in checkpoint["buffers"] if name.startswith("policy.")]
    if "run" in checkpoint:
        passed = config_of(checkpoint) | checkpoint["run"].get("arguments", {})  # to a subclass
        entries["run"] = {"config": {"data": passed["data"]}}
    return with_shareable_settings(entries)


def text_files(checkpoint: dict[str, Any], card: Card) -> dict[str, bytes]:
    config = shareable({key: value for key, value in config_of(checkpoint).items() if key not in ("run_dir", "wandb")})
    if "trainer" in config:
        config["trainer"] = {key: value for key, value in config["trainer"].items() if key not in LOCAL_OPTIONS}
    text = f"---\n{_metadata(card)}---\n\n{_body(checkpoint, config, card)}"
    return {CARD: text.encode(), TRAINING_CONFIG: to_yaml(config).encode()}


def _metadata(card: Card) -> str:
    """Return the card's header, with the names that the Hub's reinforcement learning pages look for."""
    env, task = printable(card.env), "reinforcement-learning"
    score = f"{np.mean(card.returns):.6g} +/- {np.std(card.returns):.6g}"
    result = {
        "task": {"type": task, "name": task},
        "dataset": {"type": re.sub(r"[^\w.-]+", "-", env, flags=re.ASCII), "name": env},
        "metrics": [{"type": "mean_reward", "name": "mean_reward", "value": score, "verified": False}],
    }
    metadata = {
        "library_name": "lit_ppo",
        "pipeline_tag": task,
        "tags": [task, f"deep-{task}", "ppo", *([env] if re.fullmatch(r"[\w./:-]+", env) else [])],
        "model-index": [{"name": "PPO", "results": [result]}],
    }
    return yaml.safe_dump(metadata, sort_keys=False)


def _body(checkpoint: dict[str, Any], config: dict[str, Any], card: Card) -> str:
    steps = checkpoint.get("data", {}).get("history", {}).get("env_steps")
    cells = {
        "Env": card.env,
        "Score": str(estimate(np.array(card.returns), mean)),
        "Steps trained": "" if steps is None else f"{steps:,}",
        "Seed": str(config.get("seed_everything", "")),
    }
    data = shareable(checkpoint.get("datamodule_hyper_parameters", {}))
    used = {
        "data": {key: data.get(key) for key in ENV_KEYS},
        "model": checkpoint["policy"]["network"],
    }
    custom = markdown_text(", ".join(dict.fromkeys(name for _, name in untrusted(used))))
    blanked = markdown_text(", ".join(blanked_keys(config)))
    names = [checkpoint["model_class"], checkpoint.get("datamodule_class", "RolloutDataModule")]
    classes = markdown_text(" and ".join(name for name in names if name not in ("PPO", "RolloutDataModule")))
    return BODY.format(
        env=markdown_text(card.env),
        table=markdown_table([[*cells], [*cells.values()]]),
        episodes=markdown_text(card.episodes),
        video=f"\n[{VIDEO}]({VIDEO}) shows one of them.\n" if card.has_video else "",
        env_argument=", env=env" if checkpoint["policy"]["wrappers_needed"] else "",
        custom=CUSTOM.format(custom) if custom else "",
        blanked=BLANKED.format(blanked) if blanked else "",
        classes=f", through a script that gives lit_ppo's `main` {classes}" if classes else "",
        test=printable(shlex.join(["--episodes", str(len(card.returns)), *card.env_options])),
        fit=printable(shlex.join([f"FOLDER/{TRAINING_CONFIG}", *card.env_options])),
    )
