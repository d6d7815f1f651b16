import numpy as np
import pyspiel
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from lit_ppo import PPO, RolloutDataModule, load_agent
from lit_ppo.envs.make import EnvMaker
from lit_ppo.networks.heads import CategoricalHead
from lit_ppo.support.errors import BadInput, TrainingError
from lit_ppo.types import Batch, ReplayBatch
from tests import toy_games
from tests.helpers import TINY, Spy, refusal, train

SMALL = {"num_envs": 2, "rollout_steps": 12, "passes": 1, "num_minibatches": 2, "total_steps": 48}


class IgnoresMask(CategoricalHead):
    spaces = (Discrete,)

    def sample(self, distribution, noise):
        return distribution.logits.argmin(-1)


class Refuses(toy_games.Higher):
    def step(self, action):
        assert not self.clock, "played illegal move."
        super().step(action)


class KeepsFinished(toy_games.Brawl):
    def _was_dead_step(self, action):
        pass


class ByMethod(toy_games.Brawl):
    def info(self, agent):
        return {}

    def action_masks(self):
        return super().info(self.agent_selection)["action_mask"]

    def state(self):
        return np.array([self.clock])


class OneBuffer(toy_games.Scripted):
    buffer = np.zeros(2, np.float32)

    def observe(self, agent):
        self.buffer[:] = super().observe(agent)
        return self.buffer


class NothingAtTheEnd(toy_games.Scripted):
    def observe(self, agent):
        return super().observe(agent) if self.moves else None


class EmptiesAgents(toy_games.Scripted):
    def step(self, action):
        super().step(action)
        self.agents = self.agents if self.moves else []


class OtherActions(toy_games.Scripted):
    """Its players differ in their actions."""

    def action_space(self, agent):
        return Box(2, 3, (2,)) if agent == "player_0" else Dict(a=MultiDiscrete([2, 3], start=[1, 5]), b=Discrete(2))

    def info(self, agent):
        return {} if agent == "player_0" else {"action_mask": {"a": ([0, 1], [1, 0, 1])}}

    def step(self, action):
        assert action is None or self.action_space(self.agent_selection).contains(action)
        assert not isinstance(action, dict) or action["a"].tolist() in ([2, 5], [2, 7])
        super().step(action)


def test_every_move_counts_as_one_step_and_each_player_has_a_logged_return():
    metrics = train(env=toy_games.Scripted, **SMALL).callback_metrics
    assert (metrics["env_steps"], metrics["episode/length"]) == (48, 3)
    assert (metrics["episode/return/player_0"], metrics["episode/return/player_1"]) == (-1, 1)


def test_self_imitation_stores_the_winners_own_moves_with_their_discounted_returns():
    spy = Spy()
    train(PPO(normalize_values=False), spy, env=toy_games.Scripted, gamma=0.5, replay={"min_size": 1}, **SMALL)
    replayed = [batch for batch in spy.batches[-1] if isinstance(batch, ReplayBatch)]
    player, clock = torch.cat([batch.step.obs["obs"][0] for batch in replayed]).T
    assert (player == 1).all()
    assert torch.equal(torch.cat([batch.returns[0] for batch in replayed]), torch.where(clock % 3 == 1, 0.5, 1.0))


def test_minibatch_size_counts_the_players_moves():
    spy = Spy()
    train(PPO(), spy, env=toy_games.Higher, **SMALL, minibatch_size=8)
    assert len(spy.batches[0]) == 3 and sum(batch.step.active.sum() for batch in spy.batches[0]) == 24


def test_rollouts_of_one_step_train_every_move_once():
    spy = Spy()
    train(PPO(), spy, env=toy_games.Scripted, **SMALL | {"num_envs": 1, "rollout_steps": 1, "total_steps": 9})
    clocks = [batch.step.obs["obs"][batch.step.active][:, 1] for epoch in spy.batches for batch in epoch]
    assert sorted(torch.cat(clocks).tolist()) == list(range(9))


def test_whole_episodes_stops_at_a_game_that_does_not_end(monkeypatch):
    monkeypatch.setattr("lit_ppo.rollout.plan.LONGEST_EPISODE", 30)
    with pytest.raises(TrainingError, match="has not ended after 30 moves of one player"):
        train(env=toy_games.Scripted, env_kwargs={"games": [[(0, (0, 0), ())] * 99]}, whole_episodes=True, **SMALL)


def test_a_mask_may_come_from_a_method_and_the_critic_sees_the_state():
    spy = Spy()
    train(PPO(), spy, env=ByMethod, **SMALL)  # the env refuses an illegal move
    for step in (batch.step for batch in spy.batches[-1] if isinstance(batch, Batch)):
        assert torch.equal(step.obs["@state"][step.active][:, 0], step.obs["obs"][step.active][:, 1])


def test_players_may_differ_in_their_actions_and_a_random_opponent_keeps_to_them():
    trainer = train(env=OtherActions, self_play={"share": 0.5}, **SMALL)
    (scores,) = trainer.validate(trainer.lightning_module, trainer.datamodule, verbose=False)
    assert list(trainer.lightning_module.policy.teams) == ["player_0", "player_1"]
    assert (scores["eval/losses/player_0"], scores["eval/wins/player_1"], scores["eval/wins"]) == (1, 1, 0.5)


@pytest.mark.parametrize(
    ("env", "final"),
    [(OneBuffer, [[0, 2], [1, 2]]), (NothingAtTheEnd, [[0, 0], [1, 1]]), (EmptiesAgents, [[0, 0], [1, 1]])],
)
def test_a_cut_game_gives_each_player_its_own_final_observation_or_else_its_previous_one(env, final):
    env = EnvMaker(env, {"games": [[(0, (0, 0), ()), (1, (0, 0), ())]]}).make()
    env.reset()
    env.step({"player_0": 0})
    obs, _, terminated, truncated, _ = env.step({"player_1": 0})
    assert truncated and not terminated and obs["@truncated"].all()
    assert [own.tolist() for own in obs["@agents"].values()] == final


@pytest.mark.parametrize(
    "env", ["pettingzoo.classic.rps.rps.env", "pettingzoo.classic.tictactoe.tictactoe", "mpe2.simple_spread_v4.env"]
)
def test_pettingzoos_own_envs_train_inside_their_wrappers(env):
    assert train(env=env, **SMALL).callback_metrics["loss/entropy"] > 0


def test_a_mask_with_no_legal_move_names_the_player_and_the_step():
    with pytest.raises(TrainingError, match="no legal choice to the player 'player_1' at step 2"):
        train(env=toy_games.Higher, env_kwargs={"masks": [(1, 1, 1), (0, 0, 0)]}, **SMALL)


def test_an_illegal_move_names_the_player_and_the_step():
    with pytest.raises(TrainingError, match=r"move 2 is illegal.* the player 'player_1' at step 2"):
        masks = {"masks": [(1, 1, 1), (1, 1, 0)]}
        train(PPO(network={"head": IgnoresMask}), env=toy_games.Higher, env_kwargs=masks, **SMALL)


def test_a_move_that_the_env_refuses_names_the_player_and_the_step():
    with pytest.raises(AssertionError, match=r"The move was \d, by the player 'player_1' at step 2"):
        train(env=Refuses, **SMALL)


def test_an_env_that_keeps_a_finished_player_is_refused_rather_than_looped_on():
    with pytest.raises(BadInput, match="keeps the finished player 'player_2'"):
        train(env=KeepsFinished, **SMALL)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--data.env tests.toy_games.Higher --data.multi_agent.method happo", "data.env is turn-based"),
        ("--data.self_play.share 0.5", "needs a turn-based game"),
        ("--data.env tests.toy_teams.Crew --data.self_play.share 0.5", "needs a turn-based game"),
        ("--data.env tests.toy_games.Higher --data.self_play.share 2", "data.self_play.share"),
        ("--data.env tests.toy_games.Higher --data.self_play.pool_size 0", "data.self_play.pool_size"),
        ("--model.extra_losses.magnet.rate 2", "magnet's rate"),
        ("--data.env openspiel:kuhn_pokr", "kuhn_poker"),
        ("--data.env openspiel:kuhn_poker --data.env_kwargs.player 3", "Unknown parameter 'player'"),
    ],
)
def test_bad_settings_are_refused(options, cause, capsys):
    assert cause in refusal(capsys, f"{TINY} {options}")


def test_an_agent_keeps_a_memory_for_each_seat_whether_it_plays_one_or_all():
    trainer = train(PPO(network={"memory": "gru"}), env=toy_games.Brawl, **SMALL)
    trainer.save_checkpoint("game.ckpt")
    env, everyone = trainer.datamodule.make_env(), load_agent("game.ckpt")
    alone = {player: load_agent("game.ckpt") for player in env.possible_agents}
    for seed in range(2):
        env.reset(seed=seed)
        for agent in (everyone, *alone.values()):
            agent.reset()
        for player in env.agent_iter():
            obs, _, terminated, truncated, info = env.last()
            if terminated or truncated:
                env.step(None)
                continue
            value = alone[player].value({player: obs})
            action = everyone.act({player: obs}, {player: info}, deterministic=True)
            assert action == alone[player].act({player: obs}, info, deterministic=True)
            assert everyone.value({player: obs}) == pytest.approx(value)
            env.step(action[player])


@pytest.mark.parametrize("name", ["kuhn_poker(players=3)", "dots_and_boxes", "goofspiel(num_cards=3)", "catch"])
def test_an_openspiel_game_shows_its_own_turns_moves_and_returns(name):
    env, rng = RolloutDataModule(env=f"openspiel:{name}").make_env(), np.random.default_rng(0)
    for seed in range(5):
        env.reset(seed=seed)
        returns = dict.fromkeys(env.possible_agents, 0.0)
        for player in env.agent_iter():
            obs, reward, terminated, _, info = env.last()
            returns[player] += reward
            legal = np.flatnonzero(info["action_mask"]).tolist()
            assert terminated or (player, legal) == (
                f"player_{env.game_state.current_player()}",
                env.game_state.legal_actions(),
            )
            assert obs in env.observation_space(player)
            env.step(None if terminated else rng.choice(legal))
        assert list(returns.values()) == env.game_state.returns()


def test_openspiel_deals_by_the_games_own_chances_and_hides_the_other_hand():
    env, deals = RolloutDataModule(env="openspiel:kuhn_poker").make_env(), {}
    env.reset(seed=0)
    for _ in range(1200):
        env.reset()
        deals.setdefault(tuple(env.game_state.history()), []).append(env.observe("player_0").tolist())
    assert [len(own) for own in deals.values()] == pytest.approx([200] * 6, abs=45)
    assert deals[2, 0][0] == deals[2, 1][0] != deals[1, 0][0]
    assert env.observation_space("player_0").shape == (pyspiel.load_game("kuhn_poker").information_state_tensor_size(),)
