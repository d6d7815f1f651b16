"""One rank's experience: its envs, its seeds, and the state that lets it go on after a resume."""

import logging
import time
from typing import Any, Protocol

from gymnasium.vector import VectorEnv

from lit_ppo.batch import Batch, Segment
from lit_ppo.data.history import History
from lit_ppo.data.imitation import Imitation
from lit_ppo.data.rewards import RewardScaler
from lit_ppo.data.roller import Roller
from lit_ppo.data.targets import Targets, estimate_teams
from lit_ppo.data.teams import split
from lit_ppo.data.whole_episodes import EpisodeQueue
from lit_ppo.distributed import fail_together, gather, rank, world_size
from lit_ppo.envs.restore import CannotRestore
from lit_ppo.metrics import of_team
from lit_ppo.networks.policy import Policy, teams_of
from lit_ppo.seeding import Stream, derive_seed, generator, seed_globals
from lit_ppo.speed.acting import QuickActor

log = logging.getLogger(__name__)

REPLAY = "imitation"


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
        policy: Policy,
        targets: dict[str, Targets],
        history: History,
        seed: int,
        queue: EpisodeQueue | None,
        imitations: dict[str, Imitation],
    ) -> None:
        """`targets` and `imitations` are by team. An imitation under no name takes the env's own steps."""
        self.policy, self.targets, self.history, self.seed = policy, targets, history, seed
        self.queue, self.imitations = queue, imitations
        self.scalers = {
            team: RewardScaler(own.reward_normalizer, targets[team].gamma)
            for team, own in teams_of(policy).items()
            if targets[team].normalize_rewards and own.spec.has_critic
        }
        self.num_envs = envs.num_envs
        memory = policy.blank_memory(self.num_envs)
        # `collect` gives it each epoch's actor in place of this one.
        # `History` has the window of episodes. The roller's would put their infos, of any size, in the checkpoint.
        self.roller = Roller(envs, policy.act, memory=memory, device=policy.device, window=0, keep=True)
        self.parts: dict[str, Part] = {} if queue is None else {"queue": queue}
        self.parts |= {of_team("rewards", team): scaler for team, scaler in self.scalers.items()}
        self.parts |= {of_team(REPLAY, team): imitation for team, imitation in imitations.items()}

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
        seed = derive_seed(self.seed, Stream.ENVS, self.history.epochs) + rank() * self.num_envs
        seed_globals(self.seed, rank(), self.history.epochs, 0)
        with fail_together():
            self.roller.reset(seed)

    def collect(self, steps: int) -> dict[str, Batch]:
        """Each team's rollout, with its advantages. With a queue, the envs run for as long as the queue needs."""
        counters = (rank(), self.history.epochs)
        # Reseeding makes an epoch independent of what ran before it: an evaluation, or a restart.
        seed_globals(self.seed, *counters)
        for policy in teams_of(self.policy).values():
            policy.inputs.refresh()  # and frozen from here until the next rollout, so that the first ratio is 1
        roller, queue, before = self.roller, self.queue, self.roller.env_steps
        roller.policy = QuickActor(self.policy, self.num_envs, generator(self.seed, Stream.ACTIONS, *counters))
        roller.env_seconds, started = 0.0, time.perf_counter()
        with fail_together():
            segment = roller.roll(steps) if queue is None else queue.roll(roller)
            self._rolled_at = time.perf_counter()
        self._times = {"time/env": roller.env_seconds, "time/acting": self._rolled_at - started - roller.env_seconds}
        env_steps = roller.env_steps - before if queue is None else queue.size
        self.history.add_rollout(env_steps, roller.episodes.kept, self.policy.spec, bool(segment.cost.any()))
        roller.episodes.kept.clear()

        segments = split(self.policy, segment)
        self._take_in(segment, segments)
        return estimate_teams(self.targets, segments) if queue is None else queue.exchange(segment, segments)

    def _take_in(self, segment: Segment, segments: dict[str, Segment]) -> None:
        """What is kept beyond this epoch: episodes for the replay, and statistics."""
        for team, imitation in self.imitations.items():
            imitation.add(segments[team] if team else segment)
        for team, policy in teams_of(self.policy).items():
            step = segments[team].step
            policy.inputs.observe(step.obs, step.active)
            policy.saw_masks |= step.action_mask is not None and ~step.action_mask.all()
        for team, scaler in self.scalers.items():
            scaler.observe(self.targets[team].unscaled_reward(segments[team]), segments[team].step)

    def stop_clock(self) -> dict[str, float]:
        """Where the epoch's seconds went on this rank. The updates count as ended at the first call."""
        self._times.setdefault("time/update", time.perf_counter() - self._rolled_at)
        return self._times

    def state_dict(self, with_replay: bool = True) -> dict[str, Any]:
        """This rank's state."""
        names = [name for name in self.parts if with_replay or not name.startswith(REPLAY)]
        parts = {name: self.parts[name].state_dict() for name in names}
        return {"roller": self.roller.state_dict(), **parts}

    def _restore(self, saved: list[dict[str, Any]]) -> str | None:
        """What stands in the way of going on in mid-episode on this rank, if anything."""
        mine = saved[rank()] if rank() < len(saved) else {}
        for name in self.parts.keys() & mine.keys():
            self.parts[name].load_state_dict(mine[name])
        if self.imitations and rank() == 0:
            _warn_of_missing_replays(saved)
        if len(saved) != world_size():
            return f"the checkpoint has {len(saved)} ranks and this run has {world_size()}"
        try:
            self.roller.load_state_dict(mine["roller"])
        except CannotRestore as problem:
            return str(problem)
        return None


def _warn_of_missing_replays(saved: list[dict[str, Any]]) -> None:
    if not any(name.startswith(REPLAY) for name in saved[0]):
        log.warning("The replay starts empty: this checkpoint has none. Of a run's own, only last.ckpt holds it.")
    elif len(saved) != world_size():
        fate = "are dropped" if len(saved) > world_size() else "start empty"
        log.warning(f"Each rank has its own replay, so those from rank {min(len(saved), world_size())} on {fate}.")
