"""Convert a Stable-Baselines3 `MlpPolicy` to a checkpoint that acts the same, and that can be trained further.

    python from_sb3.py MODEL.zip ENV_ID OUT.ckpt [--vec_normalize FILE.pkl]
    python -m lit_ppo test --ckpt_path OUT.ckpt
    python -m lit_ppo fit --data.env ENV_ID --init_from OUT.ckpt

Stable-Baselines3's files are pickles, so convert only those that you trust.
"""

import pickle
from argparse import ArgumentParser
from pathlib import Path

import stable_baselines3
import torch
from gymnasium.spaces import Box, MultiBinary
from pytorch_lightning import Trainer
from stable_baselines3.common.torch_layers import FlattenExtractor

from lit_ppo import PPO, BadInput, RolloutDataModule

STEPS_SEEN = 10_000  # that VecNormalize's statistics count for, when training goes on


def linear_layers(module):
    return [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear)]


def network_of(theirs):
    """Return `model.network` for their policy."""
    if not isinstance(theirs.features_extractor, FlattenExtractor) or theirs.use_sde:
        raise BadInput("Only an MlpPolicy without gSDE can be converted.")
    actor, critic = (
        [layer.out_features for layer in linear_layers(tower)]
        for tower in (theirs.mlp_extractor.policy_net, theirs.mlp_extractor.value_net)
    )
    network = {"hidden_sizes": actor, "activation": theirs.activation_fn.__name__.lower(), "layer_norm": False}
    return network | {"image_layout": "flat", "critic": None if critic == actor else {"hidden_sizes": critic}}


@torch.no_grad()
def copy_weights(theirs, ours):
    sources = [theirs.mlp_extractor.policy_net, theirs.mlp_extractor.value_net, theirs.value_net]
    for source, target in zip(sources, [ours.actor, ours.critic, ours.value_head], strict=True):
        for their_layer, our_layer in zip(linear_layers(source), linear_layers(target), strict=True):
            our_layer.load_state_dict(their_layer.state_dict())

    head = ours.heads["action"]
    weight, bias = theirs.action_net.weight, theirs.action_net.bias
    state = {}
    if isinstance(head.space, Box):  # their actions are in the env's units, and ours go from -1 to 1
        center, radius = head.scaler.center.flatten(), head.scaler.radius.flatten()
        weight, bias = weight / radius[:, None], (bias - center) / radius
        state["log_std"] = theirs.log_std - radius.log()
    elif isinstance(head.space, MultiBinary):  # they have one logit for each bit, and we have two
        weight, bias = (torch.stack([0 * part, part], dim=1).flatten(0, 1) for part in (weight, bias))
    head.load_state_dict(state | {"output.weight": weight, "output.bias": bias})


def copy_statistics(wrapper, ours):
    """Show our normaliser samples that have their mean and deviation."""
    if wrapper.clip_obs != 10:
        raise BadInput(f"Observations are clipped at 10 deviations here, but clip_obs is {wrapper.clip_obs}.")
    mean = torch.from_numpy(wrapper.obs_rms.mean)
    std = torch.from_numpy(wrapper.obs_rms.var + wrapper.epsilon).sqrt()
    ours.inputs.entries["obs"].observe(torch.stack([mean - std, mean + std] * (STEPS_SEEN // 2)))
    ours.inputs.refresh()


def convert(model_file, env, output, vec_normalize=None):
    if Path(output).exists():
        raise BadInput(f"{output} exists. Move it away, or give another name.")
    theirs = stable_baselines3.PPO.load(model_file, device="cpu")
    wrapper = vec_normalize and pickle.loads(Path(vec_normalize).read_bytes())
    # This is set only under VecNormalize, and nothing public in the file tells.
    if getattr(theirs, "_last_original_obs", None) is not None and not wrapper:
        raise BadInput("The model was trained under VecNormalize. Give that wrapper's file with --vec_normalize.")

    model = PPO(
        network=network_of(theirs.policy),
        normalize_observations=bool(wrapper and wrapper.norm_obs),
        normalize_values=bool(wrapper and wrapper.norm_reward),
        learning_rate=theirs.lr_schedule(1.0),
    )
    data = RolloutDataModule(env, gamma=theirs.gamma, gae_lambda=theirs.gae_lambda)
    with data.make_env() as made:
        if (made.observation_space, made.action_space) != (theirs.observation_space, theirs.action_space):
            raise BadInput(f"The model has {theirs.observation_space} and {theirs.action_space}, unlike {env}.")
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(max_epochs=0, accelerator="cpu", **quiet)
    trainer.fit(model, datamodule=data)  # this only builds the policy
    copy_weights(theirs.policy, model.policy)
    if model.normalize_observations:
        copy_statistics(wrapper, model.policy)
    trainer.save_checkpoint(output)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model_file", "env", "output", "--vec_normalize"):
        parser.add_argument(name)
    try:
        convert(**vars(parser.parse_args()))
    except (BadInput, FileNotFoundError) as error:
        parser.exit(2, f"{error}\n")
