"""What the DDP tests run on each rank, and the classes that their configs name."""

import math
import os

import torch
from gymnasium.spaces import flatdim
from pytorch_lightning import Callback, seed_everything
from pytorch_lightning.callbacks import ModelCheckpoint

from lit_ppo import PPO, RolloutSource
from lit_ppo.support.distributed import rank, world_size
from lit_ppo.support.errors import TrainingError
from lit_ppo.types import ReplayBatch, Segment, Step
from tests import toy_envs, toy_teams
from tests.helpers import step_of, train

SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 3, "num_minibatches": 2, "total_steps": 128}


class FixedRollouts(RolloutSource):
    """Gives this rank's share of the same four streams. The first two hold most of the inactive steps."""

    def collect(self, actor, steps):
        generator, share = torch.Generator().manual_seed(self.roller.vector_steps), 4 // world_size()
        numbers = torch.randn(5, steps + 1, 4, generator=generator) + torch.arange(4)
        obs, reward, action, ended, active = numbers[..., rank() * share : (rank() + 1) * share]
        obs, action, ended, active = obs[..., None], {"action": (action[1:] > 1).long()}, ended > 2.5, active > 0.5
        self.roller.vector_steps += steps
        self.roller.env_steps += int(active[1:].sum())
        step, final = Step({"obs": obs[1:]}, ended[:-1], active[1:]), Step({"obs": obs[0]}, ended[0], active[0])
        infos, extras = {"cost": reward[:-1].abs()}, {"sample/action": action["action"]}
        return [Segment(step, action, reward[1:], ended[1:], ended[1:] & False, infos, extras, {}, None, final, None)]


def same_data(ranks):
    extensions = {"ewma": {"advantage_decay": 0.5}, "lagrangian": {"multiplier_init": 1}}
    model = PPO(optimizer="SGD", learning_rate=0.1, entropy_coef=0.1, max_grad_norm=None, **extensions)  # scale shows
    data = SMALL | {
        "num_envs": 4 // ranks,
        "num_minibatches": 1,
        "normalize_rewards": True,
        "rollout_source": FixedRollouts,
    }
    return train(model, trainer={"devices": ranks, "max_epochs": 3}, env=toy_envs.Counter, **data)


def kl_on_one_rank(ranks):
    class Lopsided(PPO):
        def ppo_loss(self, batch):
            return super().ppo_loss(batch._replace(log_prob=batch.log_prob - 2 * rank()))  # a KL of 4.4 on rank 1

    return train(Lopsided(target_kl=1.0), trainer={"devices": ranks}, **SMALL)


def replay_on_one_rank(ranks):
    replay = {"min_size": 1, "updates": 3}
    model = PPO(normalize_values=False, network={"memory": "gru"}, lagrangian={"cost_limit": 4, "multiplier_init": 2})
    return train(model, trainer={"devices": ranks}, env=toy_envs.ByRank, replay=replay, **SMALL)


def same_replay_batch(ranks):
    """Six steps, of which one beats the critic in the first half, and three in the second."""

    class Imitator(PPO):
        def loss(self, batch):
            obs, returns = torch.arange(6.0), torch.tensor([-9.0, -9, 9, 9, 9, 9])
            obs, returns = (tensor.view(ranks, 1, -1)[rank()] for tensor in (obs, returns))
            action = {"action": obs.long() % 2}
            return self.sil_loss(ReplayBatch(step_of(obs[..., None]), None, action, returns, obs / 5, lambda _: None))

    options = {"normalize_observations": False, "normalize_values": False, "max_grad_norm": None}
    model = Imitator(optimizer="SGD", learning_rate=0.1, sil={"coef": 1, "min_samples": 3}, **options)
    return train(model, trainer={"devices": ranks, "max_epochs": 1}, env=toy_envs.Counter, **SMALL)


def agents_on_one_rank(ranks):
    class Watched(PPO):
        def on_before_optimizer_step(self, optimizer):
            moved = {name for name, team in self.policy.teams.items() if next(team.parameters()).grad is not None}
            assert "crew_1" not in moved and (len(moved) == 1 or moved == {"crew_0", "crew_2", "critic"})

    options = {"multi_agent": {"method": "happo"}, "replay": {"min_size": 1, "updates": 1}}
    return train(
        Watched(target_kl=9, ewma={"decay": 0.5}), trainer={"devices": ranks}, env=toy_teams.ByRank, **options, **SMALL
    )


def team_replay_on_one_rank(ranks):
    """Then it saves, and goes on with the same datamodule."""
    replay, once = {"min_size": 1, "updates": 2}, {"devices": ranks, "max_epochs": 2}
    first = train(trainer=once, env=toy_teams.ByRank, multi_agent={"teams": "each"}, replay=replay, **SMALL)
    first.save_checkpoint("paused.ckpt")
    first.fit_loop.max_epochs = -1
    first.fit(first.lightning_module, datamodule=first.datamodule)
    return first


def nan_on_one_rank(ranks):
    class Broken(PPO):
        def ppo_loss(self, batch):
            if (self.current_epoch, rank()) == (2, 1):
                batch = batch._replace(target=batch.target * math.nan)
            return super().ppo_loss(batch)

    saver = ModelCheckpoint("saved", save_top_k=-1)
    return train(Broken(), saver, trainer={"devices": ranks, "enable_checkpointing": True}, **SMALL)


SCENARIOS = (
    same_data,
    kl_on_one_rank,
    replay_on_one_rank,
    same_replay_batch,
    agents_on_one_rank,
    team_replay_on_one_rank,
    nan_on_one_rank,
)


def play(scenario, ranks):
    """Return the scenario's weights, step count and metrics, or the message of the error that stopped it."""
    seed_everything(0)
    try:
        trainer = scenario(ranks)
    except TrainingError as error:
        return str(error)
    metrics = {name: value for name, value in trainer.callback_metrics.items() if not name.startswith("time/")}
    return {"state": trainer.lightning_module.state_dict(), "steps": trainer.global_step, "metrics": metrics}


def play_all(folder):
    """Play every scenario on one pair of ranks, since starting processes takes longer than any of them."""
    os.chdir(folder)
    torch.set_num_threads(1)
    for scenario in SCENARIOS:
        torch.save(play(scenario, 2), f"{scenario.__name__}-{rank()}.pt")
        torch.distributed.barrier()


class KeepState(Callback):
    """Saves each rank's weights, since a checkpoint holds only rank 0's."""

    def on_train_end(self, trainer, module):
        torch.save(module.state_dict(), f"state-{trainer.global_rank}.pt")


class Joining(torch.nn.Linear):
    """An encoder for any space."""

    def __init__(self, space):
        super().__init__(flatdim(space), 5)

    def forward(self, x):
        return super().forward(torch.cat(list(x.values()), 1) if isinstance(x, dict) else x)


class Pull(torch.nn.Module):
    """A loss term with a weight of its own, which it pulls towards `to`."""

    def __init__(self, to=1.0):
        super().__init__()
        self.to, self.weight = to, torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch, output, policy):
        return (self.weight - self.to) ** 2
