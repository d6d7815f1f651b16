"""From the env's segment to one for each team. A single agent's is the env's own."""

from operator import itemgetter

import torch
from torch import Tensor

from lit_ppo.batch import Segment, Step, Tensors, map_tensors
from lit_ppo.joint import REWARD, TERMINATED, TRUNCATED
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
