"""`--init_from`: a new run whose policy starts from a checkpoint's weights and statistics."""

from pathlib import Path

from lit_ppo.checkpoints import policy_weights, read_checkpoint
from lit_ppo.errors import BadInput
from lit_ppo.networks.policy import Policy, misfit


def init_from(path: Path, policy: Policy, normalize_rewards: bool) -> None:
    """A cost critic that the checkpoint lacks starts afresh, so that a limit can be put on a trained policy."""
    try:
        checkpoint = read_checkpoint(path, policy_only=True)
    except BadInput as error:
        raise BadInput(f"init_from: {error}") from error
    problem = misfit(policy, checkpoint["policy"])
    saved = bool(checkpoint.get("datamodule_hyper_parameters", {}).get("normalize_rewards", normalize_rewards))
    if problem is None and saved != normalize_rewards:  # the critic's unit depends on it
        problem = f"The checkpoint has data.normalize_rewards {saved}, not {normalize_rewards}."
    if problem is not None:
        raise BadInput(f"init_from {path} does not fit. {problem}")
    own = policy.state_dict()
    policy.load_state_dict(own | {name: weight for name, weight in policy_weights(checkpoint).items() if name in own})
