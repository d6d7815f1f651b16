"""The suites themselves: each plug-in here has one fault, and must fail the test for it with the right message."""

from functools import partial
from itertools import count

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.distributions import Categorical, Normal

from lit_ppo import (
    ActionHead,
    BadInput,
    BatchSource,
    Body,
    Estimator,
    LossTerm,
    Memory,
    RewardSignal,
    RolloutSource,
    Schedule,
    ValueHead,
)
from tests.contracts import test_action_head as head
from tests.contracts import test_batch_source as batch_source
from tests.contracts import test_body as body
from tests.contracts import test_estimator as estimator
from tests.contracts import test_loss_term as loss_term
from tests.contracts import test_memory as memory
from tests.contracts import test_optimizer as optimizer
from tests.contracts import test_reward_signal as signal
from tests.contracts import test_rollout_source as rollout_source
from tests.contracts import test_schedule as schedule
from tests.contracts import test_training as training
from tests.contracts import test_value_head as value_head
from tests.contracts.candidates import KEYS, candidates_for, from_examples

BROKEN = []


def fails(test, message):
    def register(plugin):
        BROKEN.append(pytest.param(plugin, test, message, id=plugin.__name__))
        return plugin

    return register


class Head(ActionHead):
    spaces = (Box,)

    def __init__(self, space, features):
        super().__init__(space, features)
        self.mean, self.log_std = nn.Linear(features, 2), nn.Parameter(torch.zeros(2))

    def forward(self, features, mask):
        return Normal(self.mean(features), self.log_std.exp())


@fails(head.test_the_log_prob_is_that_of_the_samples, "samples do not follow log_prob")
class SquashesItsSamples(Head):
    def sample(self, distribution, noise):
        return distribution.sample().tanh()


@fails(head.test_the_entropy_is_that_of_the_samples, "entropy differs")
class GivesTheDeviationAsEntropy(Head):
    def forward(self, features, mask):
        distribution = super().forward(features, mask)
        distribution.entropy = lambda: distribution.stddev
        return distribution


@fails(head.test_a_chunk_has_the_log_probs_of_its_single_steps, "differs between acting")
class CountsDimensionsFromTheFront(Head):
    def forward(self, features, mask):
        return super().forward(features.softmax(1), mask)


@fails(head.test_actions_are_in_the_envs_space, "outside Box")
class DoesNotClip(Head):
    def to_env(self, sample):
        return sample


@fails(head.test_the_inputs_are_not_changed, "changed its input 'sample'")
class ClipsInPlace(Head):
    def to_env(self, sample):
        return super().to_env(sample.clamp_(-1, 1))


@fails(head.test_gradients_reach_the_features, "No gradient reaches the features")
class DetachesTheFeatures(Head):
    def forward(self, features, mask):
        return super().forward(features.detach(), mask)


@fails(head.test_the_noise_comes_from_the_generator_and_the_greedy_action_has_none, "must not be random")
class SamplesWhenGreedy(Head):
    def greedy(self, distribution):
        return distribution.sample()


@fails(head.test_masks_are_respected, "illegal action")
class IgnoresTheMask(ActionHead):
    spaces = (Discrete,)

    def __init__(self, space, features):
        super().__init__(space, features)
        self.logits = nn.Linear(features, space.n)

    def forward(self, features, mask):
        return Categorical(logits=self.logits(features))


class Cell(Memory):
    def __init__(self, inputs, size):
        super().__init__(inputs, size)
        self.cell = nn.RNNCell(inputs, size)

    def step(self, x, state):
        return (state := self.cell(x, state)), state


@fails(memory.test_nothing_leaks_across_an_episodes_start, "depends on the one before")
class ResetsOnlyAtAChunksStart(Cell):
    def forward(self, x, first, state):
        return super().forward(x, torch.cat([first[:1], torch.zeros_like(first[1:])]), state)


@fails(memory.test_step_by_step_equals_the_whole_chunk, "Single steps differ")
class SeesLaterSteps(Cell):
    def forward(self, x, first, state):
        return super().forward(x - x.mean(0), first, state)


@fails(memory.test_streams_do_not_affect_each_other, "depends on the other streams")
class ResetsAllStreams(Cell):
    def forward(self, x, first, state):
        return super().forward(x, first.any(1, keepdim=True).expand_as(first), state)


@fails(memory.test_gradients_reach_the_weights_and_earlier_steps, "No gradient reaches earlier steps")
class DetachesItsState(Cell):
    def step(self, x, state):
        return super().step(x, state.detach())


@fails(memory.test_the_outputs_and_the_state_have_their_shapes, r"must be \[L, M, size\]")
class GivesHalfItsSize(Cell):
    def step(self, x, state):
        output, state = super().step(x, state)
        return output[:, ::2], state


@fails(estimator.test_nothing_leaks_across_a_zero_discount, "depend on the next episode")
class HasItsOwnGamma(Estimator):
    def forward(self, reward, value, discount, log_ratio):
        return (target := reward + 0.99 * value[1:]) - value[:-1], target


@fails(estimator.test_a_perfect_critic_is_its_own_target, "the target must be V_t")
class SwapsItsResults(Estimator):
    def forward(self, reward, value, discount, log_ratio):
        return (target := reward + discount * value[1:]), target - value[:-1]


@fails(estimator.test_a_higher_reward_gives_a_higher_advantage, "sign")
class HasTheWrongSign(Estimator):
    def forward(self, reward, value, discount, log_ratio):
        return value[:-1] - (target := reward + discount * value[1:]), target


@fails(estimator.test_the_inputs_are_not_changed, "changed its input 'reward'")
class AddsToTheReward(Estimator):
    def forward(self, reward, value, discount, log_ratio):
        reward += discount * value[1:]
        return reward - value[:-1], reward


@fails(partial(estimator.test_each_step_has_an_advantage_and_a_target, shape=(4, 1)), r"must be \[T, B\]")
class Squeezes(Estimator):
    def forward(self, reward, value, discount, log_ratio):
        return reward.squeeze(), reward.squeeze()


@fails(schedule.test_asking_again_gives_the_same_value, "change state in observe")
class DecaysAtEachCall(Schedule):
    factor = 1.0

    def forward(self, initial, progress):
        self.factor *= 0.99
        return initial * self.factor


@fails(schedule.test_it_gives_a_finite_number_from_the_start_to_the_end, "gave None at a progress of 0.5")
class ForgetsTheSecondHalf(Schedule):
    def forward(self, initial, progress):
        return initial if progress < 0.5 else None


@fails(optimizer.test_every_weight_has_an_optimizer, "No optimiser has .*bias")
def only_matrices(named_parameters, lr):
    return torch.optim.SGD([weight for _, weight in named_parameters if weight.dim() == 2], lr)


@fails(optimizer.test_a_step_goes_against_the_gradient, "did not move")
def ascends(named_parameters, lr):
    return torch.optim.SGD(named_parameters, lr, maximize=True)


@fails(optimizer.test_a_weight_with_no_gradient_stays, "whose .grad is None")
class DecaysIdleWeights(torch.optim.SGD):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.data.mul_(0.99)
        super().step(closure)


@fails(signal.test_each_step_has_a_reward, r"must be \[T, B\]")
class KeepsALastDimension(RewardSignal):
    def reward(self, segment):
        return segment.reward[..., None]


@fails(signal.test_the_segment_is_not_changed, "changed its input 'segment'")
class ClipsTheEnvsReward(RewardSignal):
    def reward(self, segment):
        return segment.reward.clamp_(min=0)


@fails(signal.test_a_segment_with_no_active_step_does_no_harm, "no active step")
class AveragesNothing(RewardSignal):
    total = 0.0

    def reward(self, segment):
        self.total += segment.reward[segment.step.active].mean().item()
        return segment.reward - self.total


@fails(training.test_a_resumed_run_equals_an_unbroken_one, "Some state is not saved")
class CountsInAnIterator(RewardSignal):
    def setup(self):
        self.counter = count(1)

    def reward(self, segment):
        return segment.reward / next(self.counter)


@fails(training.test_a_resumed_run_equals_an_unbroken_one, "Some state is not saved")
class SavesAFunction(RewardSignal):
    def setup(self):
        self.scale = lambda: 1.0

    def reward(self, segment):
        self.scale = partial(float, self.scale() / 2)
        return segment.reward * self.scale()

    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]


@fails(training.test_every_weight_of_the_plug_in_gets_a_gradient, "No gradient reached model.weight")
class HasWeightsButNoLoss(RewardSignal):
    def setup(self):
        self.model = nn.Linear(3, 1)

    def reward(self, segment):
        return self.model(segment.step.obs["obs"])[..., 0]


@fails(loss_term.test_inactive_steps_do_not_count, "Padding and filler steps count")
def averages_over_padding(batch, output, policy):
    return output.value.square().mean()


@fails(loss_term.test_a_batch_with_no_active_step_gives_a_finite_loss, "when no step is active")
def averages_nothing(batch, output, policy):
    return output.value[batch.step.active].square().mean()


@fails(loss_term.test_it_gives_a_scalar_or_a_loss_for_each_step, "has no gradient")
class UsesTheStoredValue(LossTerm):
    def forward(self, batch, output, policy):
        return batch.value.square()


@fails(rollout_source.test_it_acts_with_the_actor_of_each_epoch_and_counts_its_steps, "did not call the actor")
class KeepsItsFirstActor(RolloutSource):
    def collect(self, actor, steps):
        return super().collect(self.roller.policy if self.env_steps else actor, steps)


@fails(rollout_source.test_a_segments_columns_line_up, r"segment.reward must be \[T, B, ...\]")
class DropsTheLastReward(RolloutSource):
    def collect(self, actor, steps):
        return [segment._replace(reward=segment.reward[:-1]) for segment in super().collect(actor, steps)]


@fails(rollout_source.test_a_new_episode_starts_only_after_one_has_ended, "has not ended")
class HidesTimeLimits(RolloutSource):
    def collect(self, actor, steps):
        return [own._replace(truncated=torch.zeros_like(own.truncated)) for own in super().collect(actor, steps)]


@fails(batch_source.test_it_yields_at_most_max_batches, "more than max_batches = 0")
class ForgetsMaxBatches(BatchSource):
    def batches(self, rollout, generator):
        yield rollout


@fails(batch_source.test_the_number_of_batches_does_not_depend_on_a_ranks_experience, "Two ranks would yield")
class YieldsABatchForEachEpisode(BatchSource):
    max_batches = 100

    def batches(self, rollout, generator):
        yield from [rollout] * int(rollout.step.first.sum())


@fails(batch_source.test_each_batch_has_a_scalar_loss, "must be a scalar")
class DoesNotReduce(ForgetsMaxBatches):
    max_batches = 1

    def loss(self, batch):
        return self.policy(batch.step, batch.memory).value.square()


@fails(body.test_steps_do_not_affect_each_other, "rest of its batch")
class CentresItsBatch(Body):
    def __init__(self, inputs):
        super().__init__()

    def forward(self, x):
        return x - x.mean(0)


@fails(body.test_the_inputs_are_not_changed, "in place")
class RectifiesInPlace(CentresItsBatch):
    def forward(self, x):
        return x.relu_()


@fails(value_head.test_training_on_the_loss_takes_the_value_to_the_target, "same units")
class ForgetsToUndoItsScale(ValueHead):
    def __init__(self, features):
        super().__init__()
        self.output = nn.Linear(features, 1)

    def forward(self, features):
        return self.output(features)

    def loss(self, prediction, target):
        return (prediction[..., 0] - target / 10).square()


@fails(value_head.test_steps_do_not_affect_each_other, "padding would count")
class CentresItsTargets(ForgetsToUndoItsScale):
    def loss(self, prediction, target):
        return super().loss(prediction, target - target.mean())


@pytest.mark.parametrize(("plugin", "test", "message"), BROKEN)
def test_a_broken_plug_in_fails_its_suite(plugin, test, message):
    (only,) = candidates_for(plugin)
    with pytest.raises(AssertionError, match=message):
        test(only)


def test_the_examples_cover_every_seam():
    assert {own.seam for own in from_examples()} == set(KEYS)


def test_a_class_that_fits_no_seam_is_refused():
    with pytest.raises(BadInput, match="Linear fits no seam"):
        candidates_for("torch.nn.Linear")
