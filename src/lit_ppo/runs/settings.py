"""The sections of a config that set up a feature. Its plug-in is named by path, and imported only if it is used."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from lit_ppo.support.errors import BadInput, below_one, choice, count, count_or_none, number, positive, positive_or_none

Admit = Literal["auto", "positive", "all", "ranked"]
Method = Literal["ippo", "mappo", "happo"]
Sharing = Literal["auto", "shared", "each"]


@dataclass
class SILConfig:
    """The self-imitation loss, which is used once `data.replay` is set.

    Args:
        coef: The weight of the whole self-imitation loss.
        value_coef: The weight of the self-imitation value loss.
        entropy_coef: The weight of the entropy bonus on replayed steps.
        clip: Advantages are clipped to at most this.
        min_samples: The loss is summed over the steps whose return beats the critic, and divided by their number, or by
            this if there are fewer.
        max_nlogp: Actions whose negative log-prob is above this give no gradient.
        normalize: Measure advantages as a share of the largest return so far. False keeps the critic's units, as the
            paper does.
    """

    coef: float = 0.1
    value_coef: float = 0.01
    entropy_coef: float = 0.0
    clip: float = 1.0
    min_samples: int = 64
    max_nlogp: float | None = None
    normalize: bool = True

    def __post_init__(self) -> None:
        self.coef = number("model.sil.coef", self.coef)
        self.value_coef = number("model.sil.value_coef", self.value_coef)
        self.entropy_coef = number("model.sil.entropy_coef", self.entropy_coef)
        self.clip = positive("model.sil.clip", self.clip)
        self.min_samples = count("model.sil.min_samples", self.min_samples)
        self.max_nlogp = positive_or_none("model.sil.max_nlogp", self.max_nlogp)


@dataclass
class EWMAConfig:
    """PPO-EWMA, which clips against a moving average of the policy. Setting it, or any of its keys, turns it on.

    Args:
        decay: The decay of the moving average of the weights, at each optimiser step. The average lags by decay / (1 -
            decay) steps.
        advantage_decay: The decay, at each epoch, of the mean and variance that standardise the advantages. 0 uses only
            the current epoch's.
    """

    decay: float = 0.889
    advantage_decay: float = 0.0

    def __post_init__(self) -> None:
        self.decay = below_one("model.ewma.decay", self.decay)
        self.advantage_decay = below_one("model.ewma.advantage_decay", self.advantage_decay)

    def as_proximal(self) -> dict:
        """Return the `model.proximal` that these settings stand for."""
        return {"class_path": "ewma", "init_args": vars(self)}


@dataclass
class LagrangianConfig:
    """A cost limit. Setting it, or any of its keys, turns it on.

    Args:
        cost_limit: The limit on an episode's mean cost, summed over its steps and agents.
        learning_rate: The Lagrange multiplier's step size. Each epoch, it moves by this times the relative amount by
            which the cost exceeds the limit.
        damping: The proportional gain on the latest epoch's excess cost, which damps the multiplier's oscillations.
        multiplier_init: The Lagrange multiplier at the start.
    """

    cost_limit: float = 25.0
    learning_rate: float = 0.3
    damping: float = 3.0
    multiplier_init: float = 0.0

    def __post_init__(self) -> None:
        self.cost_limit = number("model.lagrangian.cost_limit", self.cost_limit)
        self.learning_rate = number("model.lagrangian.learning_rate", self.learning_rate)
        self.damping = number("model.lagrangian.damping", self.damping)
        self.multiplier_init = number("model.lagrangian.multiplier_init", self.multiplier_init)
        if not (self.learning_rate or self.damping or self.multiplier_init):
            raise BadInput(
                "model.lagrangian cannot act while its learning_rate, damping and multiplier_init are all 0."
            )

    def as_signal(self) -> dict:
        """Return the entry of `model.signals` that these settings stand for."""
        return {"cost": {"class_path": "lit_ppo.features.cost_limit.CostLimit", "init_args": vars(self)}}


@dataclass
class ReplayConfig:
    """The replay of past episodes. Setting it, or any of its keys, turns self-imitation on.

    Args:
        capacity: The number of steps that each process can store.
        alpha: Steps are drawn in proportion to their priority to this power. 0 is uniform.
        beta: The exponent of the importance weights, which correct for prioritised sampling: 0 not at all, and 1 fully.
        batch_size: The number of steps in one process's replay batch.
        updates: The number of replay batches in an epoch. They follow PPO's passes.
        min_size: Replay batches begin once this many steps are stored.
        admit: Which finished episodes are stored: those with a `positive` reward at some step, or `all`. `auto` is
            `positive`, but also takes episodes with negative rewards until there has been a positive one. `ranked`
            keeps the best by return and novelty, and imitates all their steps equally.
    """

    capacity: int = 50_000
    alpha: float = 0.6
    beta: float = 0.1
    batch_size: int = 512
    updates: int = 10
    min_size: int = 100
    admit: Admit = "auto"

    def __post_init__(self) -> None:
        self.capacity = count("data.replay.capacity", self.capacity)
        self.alpha = number("data.replay.alpha", self.alpha, 0, 1)
        self.beta = number("data.replay.beta", self.beta, 0, 1)
        self.batch_size = count("data.replay.batch_size", self.batch_size)
        self.updates = count("data.replay.updates", self.updates, low=0, high=1_000_000)
        self.min_size = count("data.replay.min_size", self.min_size, low=0)
        self.admit = choice("data.replay.admit", self.admit, get_args(Admit))
        if self.min_size > self.capacity:
            raise BadInput(
                f"data.replay.min_size is {self.min_size:,}, more than data.replay.capacity = {self.capacity:,}, so "
                "nothing would ever be replayed."
            )

    def as_source(self) -> dict:
        """Return the batch source that these settings stand for."""
        cls = "ranked.RankedBuffer" if self.admit == "ranked" else "sil_buffer.SILBuffer"
        return {"class_path": f"lit_ppo.features.imitation.{cls}", "config": self}

    def as_demonstrations(self, dataset: str) -> dict:
        """Return the batch source that `data.demonstrations` stands for."""
        path = "lit_ppo.features.imitation.demonstrations.Demonstrations"
        return {"class_path": path, "dataset": dataset, "config": self}


@dataclass
class MultiAgentConfig:
    """How several agents are trained. These settings apply only to PettingZoo envs.

    Args:
        method: Under `ippo` a critic sees its agent's observation, and under `mappo` the global state too. `happo` is
            for cooperative tasks: agents are updated in turn, against one central critic of their summed reward.
        teams: Which agents share a policy: `shared` for all, `each` for none, or `{name: [agents]}`. `auto` groups
            agents whose spaces are equal and whose names differ only by a number; under `happo` it means `each`.
        agent_ids: Tell a shared policy which of its agents it acts for.
        fixed_order: Under `happo`, update the agents in the env's order rather than in a new one each epoch.
    """

    method: Method = "mappo"
    teams: Sharing | dict = "auto"
    agent_ids: bool = False
    fixed_order: bool = False

    def __post_init__(self) -> None:
        self.method = choice("data.multi_agent.method", self.method, get_args(Method))
        if not isinstance(self.teams, Mapping):
            self.teams = choice("data.multi_agent.teams", self.teams, get_args(Sharing))


@dataclass
class SelfPlayConfig:
    """Games against past policies. Setting it, or any of its keys, turns it on.

    Args:
        share: The fraction of games in which the policy moves for one player, and a past policy for the others.
        pool_size: How many past policies are kept. The oldest is dropped first.
        every_steps: The env steps between copies of the policy into the pool. By default a twentieth of the run.
    """

    share: float = 0.2
    pool_size: int = 10
    every_steps: int | None = None

    def __post_init__(self) -> None:
        self.share = number("data.self_play.share", self.share, 0, 1)
        self.pool_size = count("data.self_play.pool_size", self.pool_size, high=1000)
        self.every_steps = count_or_none("data.self_play.every_steps", self.every_steps)

    def as_source(self) -> dict:
        """Return the rollout source that these settings stand for."""
        return {"class_path": "lit_ppo.features.games.self_play.SelfPlay", "config": self}
