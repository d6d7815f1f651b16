"""One rank's experience: its envs, its seeds, and the state that lets it go on after a resume."""

import logging
from typing import Any, Protocol

from gymnasium.vector import VectorEnv

from lit_ppo.batch import Segment
from lit_ppo.data.history import History
from lit_ppo.data.imitation import Imitation
from lit_ppo.data.rewards import RewardScaler
from lit_ppo.data.roller import Roller
from lit_ppo.data.whole_episodes import EpisodeQueue
from lit_ppo.distributed import fail_together, gather, rank, world_size
from lit_ppo.envs.restore import CannotRestore
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.seeding import Stream, derive_seed, generator, seed_globals

log = logging.getLogger(__name__)


class Part(Protocol):
    def drop_unfinished(self) -> None:
        """New episodes start: forget those that were under way, and keep the rest."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Collector:
    """Rolls this rank's envs with the policy. Every rank must call each method at the same point.

    State that differs between ranks goes in `parts`: anything listed there is saved for each rank and given back to
    it. Shared state goes in the module's buffers, or in `History`.
    """

    def __init__(
        self,
        envs: VectorEnv,
        policy: ActorCritic,
        history: History,
        seed: int,
        sign_rewards: bool,
        scaler: RewardScaler | None,
        queue: EpisodeQueue | None,
        imitation: Imitation | None,
    ) -> None:
        self.policy, self.history, self.seed = policy, history, seed
        self.sign_rewards, self.scaler, self.queue, self.imitation = sign_rewards, scaler, queue, imitation
        self.num_envs = envs.num_envs
        memory = policy.blank_memory(self.num_envs)
        # `History` has the window of episodes. The roller's would put their infos, of any size, in the checkpoint.
        self.roller = Roller(envs, policy.act, memory=memory, device=policy.device, window=0, keep=True)
        parts: dict[str, Part | None] = {"rewards": scaler, "queue": queue, "imitation": imitation}
        self.parts = {name: part for name, part in parts.items() if part is not None}

    def start(self, saved: list[dict[str, Any]] | None) -> None:
        """Go on from `saved`, which has an entry for each rank. Failing that, start new episodes on all ranks."""
        if saved is not None:
            with fail_together():
                problem = self._restore(saved)
            problem = next(filter(None, gather(problem)), None)
            if problem is None:
                return
            if rank() == 0:
                log.warning(f"The resume is not exact, and new episodes start: {problem}.")
            self.roller.vector_steps = 0  # ranks order their episodes by it, and only some may have restored it
            for part in self.parts.values():
                part.drop_unfinished()
        # Consecutive seeds over all ranks, so that no two envs can share one.
        seed = derive_seed(self.seed, Stream.ENVS, self.history.rollouts) + rank() * self.num_envs
        seed_globals(self.seed, rank(), self.history.rollouts, 0)
        with fail_together():
            self.roller.reset(seed)

    def collect(self, steps: int) -> Segment:
        """A rollout whose rewards are ready for training. With a queue, it is as long as the queue needs."""
        counters = (rank(), self.history.rollouts)
        # Reseeding makes an epoch independent of what ran before it: an evaluation, or a restart.
        seed_globals(self.seed, *counters)
        noise = self.policy.noise(self.num_envs, generator(self.seed, Stream.ACTIONS, *counters))

        self.policy.inputs.refresh()  # and frozen from here until the next rollout, so that the first ratio is 1
        roller, queue, before = self.roller, self.queue, self.roller.env_steps
        with fail_together():
            segment = roller.roll(steps, noise=noise) if queue is None else queue.roll(roller, noise=noise)
        self.policy.inputs.observe(segment.step.obs, segment.step.active)
        self.policy.saw_masks |= segment.step.action_mask is not None

        self.history.add_rollout(roller.env_steps - before if queue is None else queue.size, roller.episodes.kept)
        roller.episodes.kept.clear()
        if self.imitation is not None:
            self.imitation.add(segment)
        if self.sign_rewards:
            segment = segment._replace(reward=segment.reward.sign())
        return segment if self.scaler is None else segment._replace(reward=self.scaler(segment))

    def state_dict(self, with_replay: bool = True) -> dict[str, Any]:
        """This rank's state."""
        parts = {name: part.state_dict() for name, part in self.parts.items() if with_replay or name != "imitation"}
        return {"roller": self.roller.state_dict(), **parts}

    def _restore(self, saved: list[dict[str, Any]]) -> str | None:
        """What stands in the way of going on in mid-episode on this rank, if anything."""
        mine = saved[rank()] if rank() < len(saved) else {}
        for name in self.parts.keys() & mine.keys():
            self.parts[name].load_state_dict(mine[name])
        if self.imitation is not None and "imitation" not in saved[0] and rank() == 0:
            log.warning("The replay starts empty: this checkpoint has none. Of a run's own, only last.ckpt holds it.")
        if len(saved) != world_size():
            return f"the checkpoint has {len(saved)} ranks and this run has {world_size()}"
        try:
            self.roller.load_state_dict(mine["roller"])
        except CannotRestore as problem:
            return str(problem)
        return None
