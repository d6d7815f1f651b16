"""`--init_from`: a new run whose policy starts from a checkpoint's weights and statistics."""

from pathlib import Path
from typing import Any

from lit_ppo.runtime.building import Policy, describe_mismatch
from lit_ppo.runtime.storage.checkpoints import entries_under, read_checkpoint
from lit_ppo.support.errors import BadInput


def init_from(path: Path, policy: Policy, data: dict[str, Any]) -> None:
    """A value head that the checkpoint lacks starts afresh, so that a signal can be added to a trained policy."""
    try:
        checkpoint = read_checkpoint(path, policy_only=True)
    except BadInput as error:
        raise BadInput(f"init_from: {error}") from error
    problem = describe_mismatch(policy, checkpoint["policy"])
    saved = data | checkpoint.get("datamodule_hyper_parameters", {})
    for key in ("normalize_rewards", "sign_rewards"):  # the critic's unit depends on them
        if problem is None and saved[key] != data[key]:
            problem = f"The checkpoint has data.{key} {saved[key]}, not {data[key]}."
    if problem is not None:
        raise BadInput(f"init_from {path} does not fit. {problem}")
    own = policy.state_dict()
    policy.load_state_dict(
        own | {name: weight for name, weight in entries_under("policy.", checkpoint).items() if name in own}
    )
