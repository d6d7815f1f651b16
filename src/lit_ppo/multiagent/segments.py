"""Cutting the joint env's segment into one for each team."""

from operator import itemgetter

import torch
from torch import Tensor

from lit_ppo.core.trees import map_tensors
from lit_ppo.core.types import Segment, Step, Tensors
from lit_ppo.multiagent.joint import REWARD, TERMINATED, TRUNCATED
from lit_ppo.multiagent.team_index import TeamIndex


def split_by_team(indices: dict[str, TeamIndex], segment: Segment) -> dict[str, Segment]:
    """A team's segment has [T, B x A] steps with its agents' own rewards and endings. HAPPO's critic has the env's."""
    outcomes = segment.next_obs_at(torch.ones_like(segment.ended), [REWARD, TERMINATED, TRUNCATED])
    outcomes = map_tensors(lambda tensor: tensor.unflatten(0, segment.ended.shape), outcomes)
    some_ended = (outcomes[TERMINATED] | outcomes[TRUNCATED]).any(-1)
    flags = some_ended[some_ended]
    last = Step(segment.next_obs_at(some_ended, segment.step.obs), ~flags, flags)
    return {team: _of_team(index, segment, outcomes, last, some_ended) for team, index in indices.items()}


def _of_team(index: TeamIndex, joint: Segment, outcomes: Tensors, last: Step, some_ended: Tensor) -> Segment:
    def repeated(column: Tensor) -> Tensor:
        return column.repeat_interleave(index.size, dim=1)

    def folded(parts: Tensors, paths: dict[str, list[str]], prefix: str = "") -> Tensors:
        return {prefix + name: index.fold([parts[path] for path in own], 2) for name, own in paths.items()}

    step = index.step(joint.step)
    step = step._replace(active=step.active & repeated(joint.step.active))
    reward, terminated, truncated = joint.reward, joint.terminated, joint.truncated
    if index.agents:
        reward, terminated, truncated = (index.of(outcomes[name]) for name in (REWARD, TERMINATED, TRUNCATED))
    ended = (terminated | truncated).view(*some_ended.shape, index.size)[some_ended].flatten()
    extras: dict = {
        name: index.memory(part, 2) if name in ("memory", "log_prob") else repeated(part)
        for name, part in joint.extras.items()
        if not name.startswith("sample/")
    }
    return Segment(
        step=step,
        action=folded(joint.action, index.actions),
        reward=reward * step.active,
        terminated=terminated,
        truncated=truncated,
        infos=map_tensors(repeated, joint.infos),
        extras=extras | folded(joint.sample, index.samples, "sample/"),
        ended_obs=map_tensors(itemgetter(ended), index.step(last).obs),
        start_memory=index.memory(joint.start_memory),
        final_step=index.step(joint.final_step),
        final_memory=index.memory(joint.final_memory),
    )
