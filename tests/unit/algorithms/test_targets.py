import pytest
import torch
from gymnasium.vector import AutoresetMode

from lit_ppo import Roller
from lit_ppo.algorithms.returns import GAE
from lit_ppo.algorithms.targets import TargetConfig, Targets
from tests import toy_envs
from tests.helpers import as_numbers, make_policy, step_of


def linear_critic(slope, **options):
    """A policy whose critic outputs `slope` x the observation."""
    policy = make_policy(toy_envs.Counter, hidden_sizes=[], **options)
    policy.value_head.weight.data.fill_(slope)
    return policy


def targets_of(envs, policy, steps, gamma=0.5, lam=1.0, normalize=False, batch_size=1000):
    segment = Roller(envs, policy.act, memory=policy.blank_memory(envs.num_envs)).roll(steps)
    targets = Targets(policy, TargetConfig(gamma, normalize, value_batch_size=batch_size), GAE(), signals={})
    targets.estimator.gae_lambda = lam
    return targets.standardize(targets.estimate(segment, targets.rewards(segment, {}))), targets.explained_variance()


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(("truncate", "expected"), [(False, [2.75, 3.5, 3]), (True, [3.5, 5, 6])])
def test_only_a_truncation_bootstraps_and_from_the_last_observation(mode, truncate, expected):
    batch, _ = targets_of(toy_envs.vector(mode, truncate=truncate), linear_critic(2), steps=5)
    real = batch.step.active[:, 0]
    # Rewards are 1, 2, 3, and the last observation, 3, is worth 6.
    assert batch.target[real, 0].tolist()[:3] == expected
    assert batch.advantage[real, 0].tolist()[:3] == [target - 2 * t for t, target in enumerate(expected)]
    # The rollout's own end bootstraps too: from observation 1 after a filler step, or else from 2.
    assert batch.target[-1, 0] == (1 + 0.5 * 2 if mode is AutoresetMode.NEXT_STEP else 2 + 0.5 * 4)


def test_each_truncated_env_gets_its_own_last_observation():
    kinds = iter([(2, False), (2, True), (1, True)])
    envs = toy_envs.vector(AutoresetMode.DISABLED, 3, lambda: toy_envs.Counter(*next(kinds)))
    batch, _ = targets_of(envs, linear_critic(10), steps=2, gamma=1, lam=0)
    assert batch.target.T.tolist() == [[11, 2], [11, 22], [11, 11]]


def test_advantages_before_a_truncation_ignore_the_next_episode():
    class Jackpot(toy_envs.Counter):
        def reward(self, action):
            return 1000.0 if self.episode else 1.0

    envs = toy_envs.vector(AutoresetMode.SAME_STEP, env=Jackpot, length=2, truncate=True)
    batch, _ = targets_of(envs, linear_critic(0), steps=4)
    assert batch.advantage[:, 0].tolist() == [1.5, 1, 1500, 1000]


def test_advantages_are_standardised_over_the_real_steps_only():
    envs = toy_envs.vector(AutoresetMode.NEXT_STEP, 1)
    batch, explained = targets_of(envs, linear_critic(0.5), steps=4, gamma=0, normalize=True)
    assert batch.advantage[:, 0].tolist() == pytest.approx([-1, 0, 1, 0])  # from 1, 1.5 and 2
    assert explained == pytest.approx(0.75)


def test_a_perfect_critic_of_returns_near_1000_gives_no_advantage():
    class Rich(toy_envs.Sign):
        def reward(self, action):
            return 1000 + 5 * float(self.last[0])

    policy = linear_critic(1, normalize_values=True)
    policy.value_normalizer.observe_rewards(torch.tensor([1000.0]))
    policy.value_normalizer.observe(torch.tensor([995.0, 1005.0]).repeat(10_000))
    policy.value_normalizer.refresh()
    batch, explained = targets_of(toy_envs.vector(AutoresetMode.SAME_STEP, env=Rich), policy, steps=16)
    assert batch.advantage.abs().max() < 1e-3 and explained == pytest.approx(1)
    torch.testing.assert_close(batch.target, batch.value, atol=0.01, rtol=0)


def test_a_wild_return_is_clipped_for_the_critic_but_not_in_the_advantage():
    class Glitching(toy_envs.Counter):
        def reward(self, action):
            return 1e30 if self.total == 20 else 1.0

    envs, policy = toy_envs.vector(AutoresetMode.SAME_STEP, 1, Glitching), linear_critic(0, normalize_values=True)
    batch, _ = targets_of(envs, policy, steps=50, gamma=0)
    assert batch.advantage.max() == 1e30
    assert policy.value_normalizer.inverse(batch.target).max().item() < 1e3


def test_values_are_computed_in_batches_of_bounded_size():
    policy, sizes = linear_critic(2), []
    whole, _ = targets_of(toy_envs.vector(AutoresetMode.SAME_STEP, 5, truncate=True), policy, steps=7)
    policy.value_head.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    pieces, _ = targets_of(toy_envs.vector(AutoresetMode.SAME_STEP, 5, truncate=True), policy, steps=7, batch_size=4)
    assert max(sizes) == 4 and sum(sizes) == 35 + 5 + 10  # the rollout, its end, and ten truncations: none while acting
    torch.testing.assert_close(as_numbers(pieces), as_numbers(whole))


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_with_memory_a_bootstrap_remembers_its_own_episode(memory):
    policy = make_policy(toy_envs.Counter, memory=memory)
    batch, _ = targets_of(toy_envs.vector(AutoresetMode.SAME_STEP, 1, truncate=True), policy, steps=5, lam=0)
    episode = step_of(torch.arange(4.0).view(4, 1, 1))  # its three observations, and the last
    values = policy(episode, policy.blank_memory(1)).value.flatten()
    one_step = torch.tensor([1.0, 2, 3]) + 0.5 * values[1:]
    torch.testing.assert_close(batch.target[:, 0], one_step[[0, 1, 2, 0, 1]])
