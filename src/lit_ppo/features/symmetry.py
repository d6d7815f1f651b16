"""A mirror loss (Yu et al. 2018): in the mirrored state, the policy should take the mirrored action."""

import pkgutil
from collections.abc import Callable

import torch
from gymnasium.spaces import Box
from torch import Tensor

from lit_ppo import BadInput, Batch, LossTerm, Output
from lit_ppo.toolkit import ActorCritic, Tensors, number

Mirror = Callable[..., Tensor | Tensors]


class Symmetry(LossTerm):
    """Adds a loss for acting differently in the mirrored state.

    For a Box, it is the squared difference between the greedy actions. For a discrete action, or a Box in bins,
    it is the squared difference between the log-probabilities of the action that was taken and of its mirror image.

    Args:
        observation: A function, or its dotted path, that mirrors the actor's raw observations. It maps a [N, ...]
            tensor, or for a Dict a dict of them by path, to the same.
        action: A function, or its dotted path, that mirrors the env's actions in the same way.
        weight: Multiplies the loss.
    """

    needs_actions = True

    def __init__(self, observation: str | Mirror, action: str | Mirror, weight: float = 1.0) -> None:
        super().__init__()
        self.mirrors = {"observation": _resolve(observation), "action": _resolve(action)}
        self.weight = number("symmetry's weight", weight)

    def forward(self, batch: Batch, output: Output, policy: ActorCritic) -> Tensor:
        loss = torch.zeros_like(batch.loss_weight)
        # The mirror images of the memory and of the mask are not known, so both sides go without them.
        step = batch.step._replace(action_mask=None)
        blank = policy.blank_memory(loss.shape[1])
        if blank is not None or batch.step.action_mask is not None:
            step = step._replace(first=torch.cat([torch.ones_like(step.first[:1]), step.first[1:]]))
            output = policy(step, blank, with_critic=False)
        seen = {name: step.obs[name].flatten(0, 1) for name in policy.actor_inputs if name != "@id"}
        obs = {name: part.unflatten(0, loss.shape) for name, part in self._mirror("observation", seen).items()}
        ours = output.distribution.parts
        theirs = policy(step._replace(obs=step.obs | obs), blank, with_critic=False).distribution.parts

        boxes = [path for path, head in policy.heads.items() if isinstance(head.space, Box)]
        continuous = [path for path in boxes if batch.action[path].is_floating_point()]
        samples = {
            path: head.greedy(ours[path]) if path in continuous else batch.action[path]
            for path, head in policy.heads.items()
        }
        actions = policy.to_env({path: sample.detach().flatten(0, 1) for path, sample in samples.items()})
        targets = self._mirror("action", actions)
        for path, head in policy.heads.items():
            if path in continuous:
                gap = head.to_env(head.greedy(theirs[path]).flatten(0, 1)) - targets[path]
            else:
                mirrored = head.from_env(targets[path].unflatten(0, loss.shape))
                gap = theirs[path].log_prob(mirrored) - ours[path].log_prob(samples[path]).detach()
            loss = loss + gap.square().reshape(*loss.shape, -1).sum(-1)
        return self.weight * loss

    def _mirror(self, which: str, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """Call the user's function on a copy, which it may change in place."""
        copies = {name: part.clone() for name, part in parts.items()}
        is_plain = parts.keys() in ({"obs"}, {"action"})
        given = self.mirrors[which](*copies.values() if is_plain else [copies])
        mirrored = given if isinstance(given, dict) else dict.fromkeys(parts, given)
        for name, part in parts.items():
            if getattr(mirrored.get(name), "shape", None) != part.shape:
                problem = f"the mirror of the {which} must give {name!r} as a tensor of {list(part.shape)}"
                raise BadInput(f"model.extra_losses.{self.name}: {problem}.")
        return {name: mirrored[name] for name in parts}


def _resolve(mirror: str | Mirror) -> Mirror:
    try:
        function = pkgutil.resolve_name(mirror) if isinstance(mirror, str) else mirror
    except (ImportError, AttributeError, ValueError) as error:
        raise BadInput(f"cannot import {mirror!r}: {error}") from error
    if not callable(function):
        raise BadInput(f"{mirror!r} is not a function")
    return function
