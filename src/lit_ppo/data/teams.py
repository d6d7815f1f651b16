"""From the env's segment to one for each team, and on to each team's batch. A single agent's is the env's own."""

from operator import itemgetter

import torch
from torch import Tensor

from lit_ppo.batch import Batch, Segment, Step, Tensors, map_tensors
from lit_ppo.data.targets import Targets
from lit_ppo.joint import REWARD, TERMINATED, TRUNCATED
from lit_ppo.lineup import CRITIC
from lit_ppo.networks.policy import Policy
from lit_ppo.networks.teams import Seats, Teams


def split(policy: Policy, segment: Segment) -> dict[str, Segment]:
    """A team's has [T, B x A] steps with its agents' own rewards and endings. HAPPO's critic has the env's."""
    if not isinstance(policy, Teams):
        return {"": segment}
    everywhere = torch.ones_like(segment.ended)
    outcomes = _successors(segment, everywhere, [REWARD, TERMINATED, TRUNCATED])
    outcomes = map_tensors(lambda tensor: tensor.unflatten(0, everywhere.shape), outcomes)
    some_ended = (outcomes[TERMINATED] | outcomes[TRUNCATED]).any(-1)
    flags = some_ended[some_ended]
    last = Step(_successors(segment, some_ended, list(segment.step.obs)), ~flags, flags)
    return {team: _of_team(seats, segment, outcomes, last, some_ended) for team, seats in policy.seats.items()}


def estimate(targets: dict[str, Targets], segments: dict[str, Segment]) -> dict[str, Batch]:
    batches = {team: targets[team].estimate(segment) for team, segment in segments.items()}
    if not has_central_critic(batches):
        return batches
    # The actors get the critic's advantage, and the critic keeps only its target.
    critic = batches[CRITIC]
    nothing = torch.zeros_like(critic.advantage)
    actors = {
        team: batch._replace(advantage=critic.advantage, cost_advantage=critic.cost_advantage, target=nothing)
        for team, batch in batches.items()
    }
    return actors | {CRITIC: critic._replace(advantage=nothing)}


def log_probs(targets: dict[str, Targets], segments: dict[str, Segment], envs: int) -> Tensor:
    """As the extra "log_prob" of the env's segment, for steps that get their targets after the policy has changed."""
    each = [targets[team].evaluate(segment)[0] for team, segment in segments.items()]
    return each[0] if "" in segments else torch.cat([log_prob.unflatten(1, (envs, -1)) for log_prob in each], dim=2)


def has_central_critic(batches: dict[str, Batch]) -> bool:
    return CRITIC in batches and not batches[CRITIC].action


def _of_team(seats: Seats, joint: Segment, outcomes: Tensors, last: Step, some_ended: Tensor) -> Segment:
    step = seats.step(joint.step)
    reward, terminated, truncated = joint.reward, joint.terminated, joint.truncated
    if seats.agents:
        reward, terminated, truncated = (seats.of(outcomes[name]) for name in (REWARD, TERMINATED, TRUNCATED))
    ended = (terminated | truncated).view(*some_ended.shape, seats.size)[some_ended].flatten()

    def fold(parts: Tensors, prefix: str) -> Tensors:
        return {
            prefix + name: seats.fold([parts[prefix + p] for p in paths], 2) for name, paths in seats.actions.items()
        }

    by_slot = {name: seats.memory(joint.extras[name], 2) for name in joint.extras.keys() & {"memory", "log_prob"}}
    return Segment(
        step=step,
        action=fold(joint.action, ""),
        reward=reward * step.active,
        cost=joint.cost.repeat_interleave(seats.size, dim=1),
        terminated=terminated,
        truncated=truncated,
        extras=fold(joint.extras, "sample/") | by_slot,  # type: ignore[arg-type]
        ended_obs=map_tensors(itemgetter(ended), seats.step(last).obs),
        start_memory=seats.memory(joint.start_memory),
        final_step=seats.step(joint.final_step),
        final_memory=seats.memory(joint.final_memory),
    )


def _successors(segment: Segment, where: Tensor, names: list[str]) -> Tensors:
    """[K, ...]: the observations that followed the steps in `where`, which must include the env's endings."""
    time, env = where.nonzero().unbind(1)
    is_final, ended = time == len(where) - 1, segment.ended[where]
    successors = {}
    for name in names:
        successors[name] = successor = segment.step.obs[name][time + ~is_final, env]
        successor[is_final] = segment.final_step.obs[name][env[is_final]]
        successor[ended] = segment.ended_obs[name]
    return successors
