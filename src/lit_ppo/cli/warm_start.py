"""`--init_from`: a new run whose policy starts from a checkpoint's weights and statistics."""

from dataclasses import replace
from pathlib import Path

from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.runs.building import Policy, describe_mismatch, saved_wrapper_states, with_max_items
from lit_ppo.runs.storage.checkpoints import entries_under, read_checkpoint, resize_buffers
from lit_ppo.runs.storage.damage import reading
from lit_ppo.support.errors import BadInput


class WarmStart:
    """A checkpoint or a Hub folder that a new run starts from."""

    def __init__(self, path: Path, trust: bool) -> None:
        try:
            self.checkpoint = read_checkpoint(path, trust, policy_only=True)
        except BadInput as error:
            raise BadInput(f"init_from: {error}") from error
        self.path, self.policy = path, self.checkpoint["policy"]

    def load(self, policy: Policy, data: RolloutDataModule) -> None:
        """Load the weights. A value head that the checkpoint lacks stays as initialised, so a signal can be added."""
        path, checkpoint = self.path, self.checkpoint
        with reading(path):
            problem = describe_mismatch(policy, with_max_items(self.policy, data.env_maker.max_items))
        saved = checkpoint.get("datamodule_hyper_parameters", {})
        for key in ("normalize_rewards", "sign_rewards"):  # the critic's unit depends on them
            if problem is None and key in saved and saved[key] != getattr(data, key):
                problem = f"The checkpoint has data.{key} {saved[key]}, not {getattr(data, key)}."
        if problem is not None:
            raise BadInput(f"init_from {path} does not fit. {problem}")
        with reading(path):
            kept = {key: self.policy[key] for key in ("wrappers_needed", "hides_text")}
            policy.note_env(replace(policy.env_notes, wrapper_states=saved_wrapper_states(self.policy), **kept))
            resize_buffers(policy, checkpoint, prefix="policy")
            weights = entries_under("policy.", checkpoint, policy)
            policy.load_state_dict({name: weights.get(name, own) for name, own in policy.state_dict().items()})
