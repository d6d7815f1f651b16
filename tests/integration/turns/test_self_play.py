import re

import pytest
import torch
from gymnasium.spaces import Discrete
from pytorch_lightning import Callback

from lit_ppo import PPO, Evaluation
from lit_ppo.networks.distributions import Categorical
from lit_ppo.networks.heads import CategoricalHead
from tests import toy_games
from tests.helpers import TINY, Spy, assert_same_run, checkpoint, cli, fit, refusal, rows, train

SMALL = {"num_envs": 8, "rollout_steps": 32, "passes": 1, "num_minibatches": 1}
HIGHER = f"{TINY} --data.env tests.toy_games.Higher --model.learning_rate 0"


class Names(Callback):
    """Makes the policy name `numbers[epoch]` for certain."""

    def __init__(self, numbers: list[int]):
        self.numbers = numbers

    def on_train_epoch_start(self, trainer, module):
        with torch.no_grad():
            module.policy.teams["player"].heads["action"].output.bias[:] = (
                50 * torch.eye(3)[self.numbers[trainer.current_epoch]]
            )


class Rewards(PPO):
    columns = ("reward",)


def naming(*numbers):
    callback = f"{{class_path: {__name__}.Names, init_args: {{numbers: {list(numbers)}}}}}"
    return f"{HIGHER} --trainer.callbacks '[{callback}]' --data.total_steps {32 * len(numbers)}"


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_past_policies_play_their_share_of_the_games_and_their_moves_are_not_trained_on(share):
    spy, settings = Spy(), {"share": share, "every_steps": 10_000}
    data = {"env": toy_games.Higher, "self_play": settings, "total_steps": 512, **SMALL}
    train(Rewards(learning_rate=0), Names([0, 2]), spy, **data)
    (batch,) = spy.batches[1]
    active = batch.step.active
    reward, seat = batch.extras["reward"][active], batch.step.obs["obs"][active][:, 0]
    wins = int(reward.sum())  # the present policy beats the past one, and draws with itself
    assert (batch.action["action"][active] == 2).all() and active.sum() == 256 - wins
    assert wins == pytest.approx(128 * share, abs=20 * (share == 0.5))
    assert spy.rows[-1].get("self_play/return") == (1 if share else None)
    assert seat[reward == 1].sum() == pytest.approx(wins / 2, abs=20)


def test_the_pool_keeps_the_newest_copies_as_they_were():
    data = {"env": toy_games.Higher, "self_play": {"pool_size": 2, "every_steps": 512}, "total_steps": 7 * 256}
    trainer = train(PPO(learning_rate=0), Names([0, 0, 0, 1, 0, 2, 0]), **data, **SMALL)
    pool = trainer.datamodule.collector.plugins["self_play"].pool
    named = {steps: int(own.teams["player"].heads["action"].output.bias.argmax()) for steps, own in pool.items()}
    assert named == {1024: 1, 1536: 2}


def test_the_magnet_is_a_slow_copy_and_its_loss_is_the_kl_to_it():
    network = {"hidden_sizes": [64, 64], "activation": "tanh", "layer_norm": False}  # its features are small
    spy, model = Spy(), PPO(learning_rate=0, network=network, extra_losses={"magnet": {"weight": 3.0, "rate": 0.4}})
    train(model, Names([0, 0, 1]), spy, env=toy_games.Higher, total_steps=768, **SMALL)
    # The magnet's logits are 0.6 x [50, 0, 0] + 0.4 x [0, 50, 0], and the policy is sure of the second.
    assert [row["loss/magnet"] for row in spy.rows] == pytest.approx([0, 0, 3 * 10], abs=1e-3)


def test_evaluation_plays_each_seat_against_random_legal_moves():
    data = {"env": toy_games.Higher, "env_kwargs": {"masks": [(1, 1, 1), (0, 1, 1)]}, "total_steps": 256, **SMALL}
    metrics = train(PPO(learning_rate=0), Names([1]), Evaluation(episodes=600, num_envs=100), **data).callback_metrics
    found = [metrics[f"eval/{name}/player_{seat}"] for seat in (0, 1) for name in ("wins", "draws", "losses")]
    assert found == pytest.approx([0, 1 / 2, 1 / 2, 1 / 3, 1 / 3, 1 / 3], abs=0.08)
    assert metrics["eval/return"] == pytest.approx(metrics["eval/wins"] - metrics["eval/losses"])
    assert metrics["eval/wins"] == pytest.approx(found[3] / 2)


def test_a_game_that_is_cut_in_evaluation_counts_the_seats_own_return_so_far():
    data = {"env": toy_games.Scripted, "env_kwargs": {"games": [[(0, (1, 10), ())] * 9]}, "total_steps": 256, **SMALL}
    metrics = train(PPO(), Evaluation(episodes=2, max_steps=4), **data).callback_metrics
    assert (metrics["eval/return/player_0"], metrics["eval/return/player_1"]) == (4, 40)


def test_a_cooperative_game_is_scored_with_the_policy_in_all_seats():
    data = {"env": toy_games.Scripted, "env_kwargs": {"games": [[(0, (1, 10), (0, 1))]]}, "total_steps": 256, **SMALL}
    metrics = train(PPO(), Evaluation(opponent="self"), **data).callback_metrics
    assert metrics["eval/return"] == 11 and "eval/wins" not in metrics


class Together(toy_games.Higher):
    def step(self, action):
        super().step(action)
        self.rewards = dict.fromkeys(self.rewards, sum(self.named) if len(self.named) == 2 else 0)
        self._cumulative_rewards = dict(self.rewards)


def test_where_all_players_get_the_same_return_that_chooses_the_best_and_the_run_says_so(capsys):
    fit(f"{naming(2, 0)} --data.env {__name__}.Together --run_dir run --evaluation.every_steps 1")
    assert checkpoint("run", "best")["epoch"] == 0 and "set evaluation.opponent to self" in capsys.readouterr().out


class CostlyTwo(toy_games.Higher):
    def info(self, agent):
        return super().info(agent) | {"cost": float(self.named[-1:] == [2])}


def test_a_limited_cost_is_measured_without_the_random_players():
    model = PPO(learning_rate=0, lagrangian={"cost_limit": 0.1})
    metrics = train(
        model, Names([1]), Evaluation(episodes=16), env=CostlyTwo, total_steps=256, **SMALL
    ).callback_metrics
    assert metrics["eval/cost"] == 0 and metrics["eval/losses"] > 0


class Cooling(CategoricalHead):
    spaces = (Discrete,)

    def __init__(self, space, features):
        super().__init__(space, features)
        self.bias = 5.0

    def forward(self, features, mask):
        return Categorical(super().forward(features, mask).logits + self.bias * torch.arange(3))

    def update(self, stats):
        self.bias -= 2.5


def test_past_policies_keep_their_heads_attributes_over_a_resume():
    options = f"{HIGHER} --model.network.head {__name__}.Cooling --data.self_play.share 1 --evaluation.every_steps 1"
    fit(f"{options} --data.total_steps 192 --run_dir whole")
    fit(f"{options} --data.total_steps 192 --run_dir run --trainer.max_epochs 4")
    fit(f"{options} --data.total_steps 192 --run_dir run")
    assert_same_run("whole", "run")


class MisleadingRandomPlay(toy_games.Higher):
    """1 still loses to 2, but it beats 0 by so much that it does best against random play."""

    def step(self, action):
        super().step(action)
        if sorted(self.named[:2]) == [0, 1] and len(self.named) == 2:
            self.rewards = {player: 10 * reward for player, reward in self.rewards.items()}
            self._cumulative_rewards = dict(self.rewards)


def test_best_is_chosen_by_games_against_the_best_so_far_and_not_by_the_return_against_random_play():
    options = f"{naming(0, 1, 2, 2, 1, 0)} --data.env {__name__}.MisleadingRandomPlay --run_dir run"
    options += " --evaluation.every_steps 1 --evaluation.episodes 30 --evaluation.num_envs 30"
    fit(f"{options} --trainer.max_epochs 4")
    fit(options)
    assert [row["eval/margin_over_best"] for row in rows("run")] == [0, 20, 2, 0, -2, -2]
    assert checkpoint("run", "best")["epoch"] == 3 and rows("run")[3]["eval/return"] < rows("run")[1]["eval/return"]


def test_the_test_command_plays_random_moves_a_checkpoint_or_itself(capsys):
    def mean_of(name, options):
        capsys.readouterr()
        cli(f"test --ckpt_path one/checkpoints/last.ckpt --data.num_envs 100 {options}")
        return float(re.search(rf"  {name} +mean (\S+)", capsys.readouterr().out)[1])

    fit(f"{naming(1)} --run_dir one")
    fit(f"{naming(2)} --run_dir two --model.network.memory gru")
    assert mean_of("draws", "--episodes 20") == mean_of("draws", "--episodes 20 --opponent random")
    assert mean_of("draws", "--episodes 100") == pytest.approx(1 / 3, abs=0.12)
    assert mean_of("losses", "--episodes 4 --opponent two/checkpoints/last.ckpt") == 1
    assert mean_of("return/player_0", "--episodes 4 --opponent self") == 0

    fit(f"{TINY} --run_dir pole --trainer.max_epochs 1")
    fit(f"{TINY} --run_dir brawl --trainer.max_epochs 1 --data.env tests.toy_games.Brawl")
    for ours, theirs, cause in [
        ("one", "pole", "not trained on a turn-based game"),
        ("one", "brawl", "has the players player_0, player_1, player_2"),
        ("one", "missing", "missing/checkpoints/last.ckpt"),
        ("pole", "one", "needs a turn-based game"),
    ]:
        options = f"--ckpt_path {ours}/checkpoints/last.ckpt --opponent {theirs}/checkpoints/last.ckpt"
        assert cause in refusal(capsys, options, "test")
