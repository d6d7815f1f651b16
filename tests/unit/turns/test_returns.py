import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lit_ppo.algorithms.returns import GAE
from lit_ppo.algorithms.targets import TargetConfig, Targets
from lit_ppo.envs.inspection import spec_of
from lit_ppo.envs.make import EnvMaker
from lit_ppo.features.games.source import Turns
from lit_ppo.networks.config import NetworkConfig, PolicyConfig
from lit_ppo.rollout.minibatches import minibatches
from lit_ppo.rollout.plan import Plan
from lit_ppo.rollout.roller import Actor, Roller
from lit_ppo.runs.building import build_policy, make_spec
from lit_ppo.runs.settings import MultiAgentConfig
from lit_ppo.seams import RolloutSource
from lit_ppo.types import Step
from tests.helpers import attach
from tests.toy_games import Scripted

TWICE = [(0, (0, 0), ()), (1, (0, 0), ()), (1, (-1, 1), (0, 1))]
THREE = [(0, (1, 2, 3), ()), (2, (4, 5, 6), ()), (1, (7, 8, 9), ()), (0, (1, 1, 1), (0, 1, 2))]
KNOCKOUT = [(1, (0, 1, 0), ()), (0, (2, -5, 0), (1,)), (2, (1, 0, 1), ()), (0, (3, 0, -3), (0, 2))]
CUT = [(0, (1, 0), ()), (1, (2, 3), ()), (0, (4, 5), ())]


def source_for(games, teams="auto", memory=None, whole_games=False):
    envs = EnvMaker(Scripted, {"games": games}).vector(2)
    spec = make_spec(spec_of(envs), MultiAgentConfig(teams=teams), [])
    policy = build_policy(spec, PolicyConfig(NetworkConfig([4], memory=memory, memory_size=3), False, False))
    inner = RolloutSource()
    plan = Plan(1000, 2, 8, 1, TargetConfig(1.0, False), value_batch_size=5, longest_episode=100)
    source = attach(Turns(inner, whole_games, plan), "turns", policy)
    source.roller = inner.roller = Roller(envs, None, memory=policy.blank_memory(2), seed=0)
    return source


def rollouts_of(source, steps, gamma=1.0, gae_lambda=1.0, each_pass=False):
    """Yield each team's targets and its rollout."""
    estimator, policy = GAE(each_pass), source.policy
    estimator.gae_lambda = gae_lambda
    for segment in source.collect(Actor(policy, torch.Generator().manual_seed(0)), steps):
        targets = Targets(policy.teams[segment.step.team], TargetConfig(gamma, False), estimator, {}, ("reward",))
        yield targets, targets.estimate(segment, segment.reward[..., None])


def by_move(rollout, column):
    """Map the clock of each move of the first env to a column's value."""
    half = slice(rollout.step.active.shape[1] // 2)
    active = rollout.step.active[:, half]
    return dict(
        zip(rollout.step.obs["obs"][:, half, 1][active].tolist(), column[:, half][active].tolist(), strict=True)
    )


def chains_of(games, moves):
    """Replay each player's turns alone, for at least `moves` moves. Yield its number, its [clock, reward] at each turn,
    the clock at its end, and whether it was truncated."""
    clock = 0
    while clock <= moves:
        for game in games:
            for player in range(len(game[0][1])):
                turns = []
                for now, (mover, rewards, terminated) in enumerate(game, start=clock):
                    turns += [[now, 0.0]] if mover == player else []
                    if turns:
                        turns[-1][1] += rewards[player]
                    if player in terminated:
                        break
                yield player, turns, now + 1, player not in terminated
            clock += len(game)


def values_along(policy, player, clocks):
    team = next(own for name, own in policy.teams.items() if f"player_{player}" in policy.spec.teams[name])
    obs, first = torch.tensor([[[player, clock]] for clock in clocks]).float(), torch.arange(len(clocks))[:, None] == 0
    return team(Step({"obs": obs}, first, first | True), team.blank_memory(1)).value.flatten().tolist()


def expected_targets(policy, games, start, stop, gamma, gae_lambda, whole_games):
    """Return the target of each move that becomes ready after more than `start` and at most `stop` moves."""
    found = {}
    for player, turns, end, is_cut in chains_of(games, stop):
        values = values_along(policy, player, [*(clock for clock, _ in turns), end])
        values[-1] *= is_cut
        ready_at, advantage = [end if whole_games else clock for clock, _ in turns[1:]] + [end], 0.0
        for index in reversed(range(len(turns))):
            if start < ready_at[index] <= stop:
                delta = turns[index][1] + gamma * values[index + 1] - values[index]
                advantage = delta + gamma * gae_lambda * advantage
                found[turns[index][0]] = advantage + values[index]
    return found


@st.composite
def random_games(draw):
    players, games = draw(st.integers(1, 4)), []
    for _ in range(draw(st.integers(1, 3))):
        left, game = list(range(players)), []
        for _ in range(draw(st.integers(1, 9))):
            if left:
                out = [player for player in left if draw(st.integers(0, 7)) == 7]
                game.append((draw(st.sampled_from(left)), [draw(st.integers(-3, 3)) for _ in range(players)], out))
                left = [player for player in left if player not in out]
        games.append(game)
    return games


@settings(max_examples=30)
@given(
    random_games(), st.integers(1, 7), st.sampled_from(["auto", "each"]), st.sampled_from([None, "gru"]), st.booleans()
)
@example([TWICE], 2, "auto", None, False)
@example([THREE], 3, "each", "gru", False)
@example([KNOCKOUT], 5, "auto", "gru", False)
@example([CUT], 2, "auto", "gru", False)
@example([CUT, TWICE], 4, "each", None, True)
def test_targets_equal_those_of_each_players_turns_replayed_alone(games, steps, teams, memory, whole_games):
    source = source_for(games, teams, memory, whole_games)
    for _ in range(4):
        start, found = source.roller.vector_steps, {}
        for targets, rollout in rollouts_of(source, steps, 0.9, 0.7, each_pass=True):
            found |= by_move(rollout, rollout.target)
            again = targets.estimate_again(rollout)
            assert by_move(again, again.target) == pytest.approx(by_move(rollout, rollout.target), abs=1e-4)
        expected = expected_targets(source.policy, games, start, source.roller.vector_steps, 0.9, 0.7, whole_games)
        assert found == pytest.approx(expected, abs=1e-4)


def test_a_moves_then_b_moves_twice_and_wins():
    ((_, rollout),) = rollouts_of(source_for([TWICE]), 3)
    assert by_move(rollout, rollout.target) == pytest.approx({0: -1, 1: 1, 2: 1}, abs=1e-6)


def test_a_reward_on_the_other_players_move_reaches_its_step_once_across_the_end_of_a_rollout():
    game = [(0, (1, 0), ()), (1, (10, 2), ()), (1, (100, 20), ()), (1, (1000, 0), ()), (0, (0, 0), (0, 1))]
    source = source_for([game])
    rewards = [by_move(own, own.extras["reward"]) for _ in range(3) for _, own in rollouts_of(source, 2)]
    assert rewards == [{1: 2}, {0: 1111, 2: 20}, {3: 0, 4: 0}]


def test_a_move_that_waited_keeps_the_log_probability_of_the_policy_that_made_it():
    source = source_for([[(0, (0, 0), ()), (1, (0, 0), ()), (1, (0, 0), ()), (0, (0, 0), (0, 1))]])
    list(rollouts_of(source, 2))
    with torch.no_grad():
        source.policy.teams["player"].heads["action"].output.bias += torch.tensor([20.0, 0, 0])
    ((_, rollout),) = rollouts_of(source, 2)
    assert by_move(rollout, rollout.log_prob) == pytest.approx({0: -np.log(3), 2: 0, 3: 0}, abs=0.05)


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_chunks_of_a_players_moves_give_what_it_computed_while_acting(memory):
    source = source_for([KNOCKOUT, [(0, (1, 1, 1), ())] * 9 + THREE], memory=memory)
    for _ in range(4):
        for targets, rollout in rollouts_of(source, 7):
            for batch in minibatches(rollout, 2, 3, torch.Generator()):
                value = targets.policy(batch.step, batch.memory).value
                torch.testing.assert_close(value[batch.step.active], batch.value[batch.step.active])


def test_a_waiting_move_is_dropped_when_a_source_resets_the_envs():
    source = source_for([[(0, (5, 0), ()), (1, (0, 0), ()), (1, (0, 0), ()), (0, (0, 0), (0, 1))]])
    list(rollouts_of(source, 2))
    source.roller.reset()
    ((_, rollout),) = rollouts_of(source, 4)
    assert by_move(rollout, rollout.extras["reward"]) == {2: 5, 3: 0, 4: 0, 5: 0}
