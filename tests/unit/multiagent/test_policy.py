import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from lit_ppo import PPO, Roller, RolloutDataModule
from lit_ppo.support.trees import map_tensors
from tests import toy_teams
from tests.helpers import make_policy, step_of


def test_a_shared_recurrent_policy_gives_each_of_three_agents_what_it_would_get_alone():
    def numbers(output):
        return torch.cat([output.distribution.parts["action"].logits, output.value[..., None]], -1)

    spans = [(0, 6), (2, 6), (0, 3)]
    data = RolloutDataModule(toy_teams.Crew, {"spans": spans}, num_envs=2, multi_agent={"method": "ippo"})
    envs, model = data.open_envs(), PPO(network={"memory": "lstm"})
    model.build(data.spec)
    policy, shared = model.policy, model.policy.teams["crew"]
    shared.heads["action"].output.weight.data *= 100  # or every memory would give almost the same logits
    segment = policy.split({"": Roller(envs, policy.act, memory=policy.blank_memory(2)).roll(12)})["crew"]
    in_one_chunk = numbers(policy(segment.step, segment.start_memory))
    flat = map_tensors(lambda tensor: tensor.flatten(0, 1), (segment.step, segment.extras["memory"]))
    from_stored_memory = numbers(policy(*flat)).view(12, 6, 3)
    for agent, (start, end) in enumerate(spans):
        alone = numbers(shared(step_of([[[agent, t]] for t in range(start, end)]), shared.blank_memory(1)))[:, 0]
        for outputs in (in_one_chunk, from_stored_memory):
            for stream, episode in [(agent, 0), (3 + agent, 0), (agent, 6)]:
                torch.testing.assert_close(outputs[episode + start : episode + end, stream], alone)


class Greedy(nn.Module):
    """Takes every entry that it is given."""

    def __init__(self, space):
        super().__init__()

    def forward(self, entries):
        return torch.cat(list(entries.values()), dim=1)


@pytest.mark.parametrize("network", [{}, {"memory": "gru"}, {"encoder": Greedy}])
def test_critic_keys_reach_the_critic_and_not_the_actor(network):
    class Env:
        observation_space, action_space = Dict(seen=Box(-1, 1), secret=Box(-1, 1)), Discrete(2)

    policy = make_policy(Env, critic_keys=["secret"], **network)
    step = step_of(torch.zeros(3, 1))._replace(
        obs={name: torch.rand(3, 1).requires_grad_() for name in ("seen", "secret")}
    )
    output = policy(step, policy.blank_memory(3))
    distribution, value = output.distribution, output.value
    for output, expected in [(distribution.entropy(), [True, False]), (value, [True, True])]:
        gradients = torch.autograd.grad(output.sum(), list(step.obs.values()), allow_unused=True, retain_graph=True)
        assert [gradient is not None for gradient in gradients] == expected
