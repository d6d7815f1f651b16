"""Giving a policy from before format 3 the inputs that it was trained with: its groups, no text, and no positions."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pytorch_lightning import Trainer

from lit_ppo.runs.building import spec_from_dict

if TYPE_CHECKING:
    from lit_ppo.module import PPO


def keep_old_inputs(model: "PPO", trainer: Trainer | None, saved: dict[str, Any]) -> None:
    """Build the model again if it sees more than the `saved` policy. Lightning builds before it reads a checkpoint."""
    if not saved["hides_text"]:
        return
    if sees_order := model.network.ordered and not saved["network"].get("ordered", True):
        model.network = model.hparams["network"] = replace(model.network, ordered=False)
    data = getattr(trainer, "datamodule", None)
    if trainer is None or data is None:
        return
    data.keep_groups(spec_from_dict(saved["spec"]))
    if not (sees_order or model.policy.spec.env_spec.has_text or data.spec != model.policy.spec):
        return
    data.hide_text()
    data.open_envs()
    del model.policy
    model.build(data.spec)
    if trainer.state.fn == "fit":
        data.connect(model, trainer)
