"""Distillation: the student acts, and is pulled to the actions of a teacher that may see more."""

from collections.abc import Mapping
from pathlib import Path

import torch
from gymnasium.spaces import Box
from torch import Tensor

from lit_ppo import BadInput, Batch, LossTerm, Output, Segment, Step, load_agent
from lit_ppo.toolkit import ActorCritic, number, rows_where


class Distill(LossTerm):
    """Adds a loss for differing from the teacher's greedy action.

    For a Box, it is the squared difference between the two greedy actions. For a discrete action, it is the student's
    negative log-probability of the teacher's action.

    Args:
        teacher: The teacher's checkpoint.
        weight: Multiplies the loss.
        inputs: Maps entries of the teacher's observation to entries of this env's, where their names differ.
        trust: Allow the teacher's own network parts to be imported.
    """

    needs_actions = True

    def __init__(
        self, teacher: str, weight: float = 1.0, inputs: Mapping[str, str] | None = None, trust: bool = False
    ) -> None:
        super().__init__()
        self.path, self.trust = str(teacher), trust
        self.weight = number("distill's weight", weight)
        self.renamed = dict(inputs or {})
        self.memory: Tensor | None = None

    def setup(self) -> None:
        key = f"model.extra_losses.{self.name}"
        student = self.policy
        teachers = load_agent(Path(self.path).expanduser(), self.trust).policy.actor_critics
        if (teacher := teachers.get(student.team)) is None:
            raise BadInput(f"{key}: the teacher has no policy for {student.team or 'a single agent'}.")
        if teacher.spec.action != student.spec.action:
            raise BadInput(f"{key}: the teacher acts in {teacher.spec.action}, not in {student.spec.action}.")
        for name in self.renamed.keys() - teacher.actor_inputs.keys():
            raise BadInput(f"{key}: inputs names {name!r}, but the teacher sees {', '.join(teacher.actor_inputs)}.")
        for name, space in teacher.actor_inputs.items():
            if getattr(student.spec.leaves.get(self.renamed.get(name, name)), "shape", None) != space.shape:
                has = ", ".join(f"{path} {leaf.shape}" for path, leaf in student.spec.leaves.items())
                raise BadInput(f"{key}: the teacher sees {name} {space.shape}, but data.env has {has}. Set inputs.")
        # As a submodule it is saved, so a resume keeps this teacher. Lightning would warn of its evaluation mode.
        self.teacher = teacher.train()

    def add_columns(self, segment: Segment) -> dict[str, Tensor]:
        """Compute the teacher's actions for the whole rollout, in order, since the teacher may have memory."""
        teacher = self.teacher.eval()
        step = segment.step
        actions = []
        if self.memory is None or len(self.memory) != step.first.shape[1]:
            self.memory = teacher.blank_memory(step.first.shape[1])
        for t in range(len(step.first)):
            obs = {name: step.obs[self.renamed.get(name, name)][t] for name in teacher.actor_inputs}
            mask = None if step.action_mask is None else step.action_mask[t]
            memory = None if self.memory is None else self.memory.to(teacher.device)
            action, self.memory, _ = teacher.act(Step(obs, step.first[t], step.active[t], mask), memory)
            if memory is not None and self.memory is not None:  # padding leaves the memory as it is
                self.memory = rows_where(step.active[t], self.memory, memory)
            actions.append(action)
        return {f"{self.name}/{path}": torch.stack([action[path] for action in actions]) for path in actions[0]}

    def forward(self, batch: Batch, output: Output, policy: ActorCritic) -> Tensor:
        loss = torch.zeros_like(batch.loss_weight)
        for path, head in policy.heads.items():
            distribution = output.distribution.parts[path]
            target = batch.extras[f"{self.name}/{path}"]
            if isinstance(head.space, Box):
                gap = (head.to_env(head.greedy(distribution).flatten(0, 1)).view_as(target) - target).square()
            else:
                gap = -distribution.log_prob(head.from_env(target))
            loss = loss + gap.reshape(*loss.shape, -1).sum(-1)
        return self.weight * loss
