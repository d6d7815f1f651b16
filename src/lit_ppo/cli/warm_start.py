"""`--init_from`: a new run whose policy starts from a checkpoint's weights and statistics."""

from pathlib import Path
from typing import Any

from lit_ppo.errors import BadInput
from lit_ppo.networks.policy import Policy, misfit
from lit_ppo.storage.checkpoints import policy_weights, read_checkpoint


def init_from(path: Path, policy: Policy, data: dict[str, Any]) -> None:
    """A cost critic that the checkpoint lacks starts afresh, so that a limit can be put on a trained policy."""
    try:
        checkpoint = read_checkpoint(path, policy_only=True)
    except BadInput as error:
        raise BadInput(f"init_from: {error}") from error
    problem = misfit(policy, checkpoint["policy"])
    saved = data | checkpoint.get("datamodule_hyper_parameters", {})
    for key in ("normalize_rewards", "sign_rewards"):  # the critic's unit depends on them
        if problem is None and saved[key] != data[key]:
            problem = f"The checkpoint has data.{key} {saved[key]}, not {data[key]}."
    if problem is not None:
        raise BadInput(f"init_from {path} does not fit. {problem}")
    own = policy.state_dict()
    policy.load_state_dict(own | {name: weight for name, weight in policy_weights(checkpoint).items() if name in own})
