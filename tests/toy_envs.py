"""Tiny envs whose right answers are known."""

import os
import signal
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


def rank():
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))


class Counter(gym.Env):
    """Observes t, earns t + 1, and ends after `length` steps. Other envs override `observe` and `reward`."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)

    def __init__(self, length=3, truncate=False):
        self.length, self.truncate = length, truncate
        self.episode, self.total = -1, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self._obs(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.reward(action)
        self.t, self.total = self.t + 1, self.total + 1
        ended = self.t >= self.length
        return self._obs(), reward, ended and not self.truncate, ended and self.truncate, self.info()

    def _obs(self):
        obs = self.observe()
        self.last = np.array([obs], np.float32) if isinstance(obs, int | float) else obs
        return self.last

    def observe(self):
        return self.t

    def reward(self, action):
        return self.t + 1.0

    def info(self):
        return {"t": self.t}


class Constant(Counter):
    def __init__(self, length=5, truncate=False, pays=1.0):
        super().__init__(length, truncate)
        self.pays = pays

    def observe(self):
        return 1.0

    def reward(self, action):
        return self.pays


class PaysAtTheEnd(Counter):
    def reward(self, action):
        return float(self.t == self.length - 1)


class PaysByTable(Counter):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def reward(self, action):
        return self.table[action]


class Sign(Counter):
    """One step. Shows `offset` - 1 or `offset` + 1, and pays for the action 0 or 1 that matches."""

    def __init__(self, offset=0.0):
        super().__init__(length=1)
        self.offset = offset

    def observe(self):
        return self.offset + float(self.np_random.choice([-1, 1]))

    def reward(self, action):
        return float(action == (self.last[0] > self.offset))


class Aim(Sign):
    """The best action is 150 + 20 x the observation."""

    action_space = Box(100, 200, (1,))

    def reward(self, action):
        return -float(abs(action[0] - (150 + 20 * self.last[0])))


class Drifting(Counter):
    """Observations of any space, which keep growing where it is an unbounded Box."""

    def __init__(self, observation_space, action_space, length=7):
        super().__init__(length, truncate=True)
        self.observation_space, self.action_space = observation_space, action_space

    def observe(self, space=None):
        space = self.observation_space if space is None else space
        if isinstance(space, Dict):
            return {key: self.observe(child) for key, child in space.items()}
        if isinstance(space, Tuple):
            return tuple(self.observe(child) for child in space)
        if isinstance(space, Box) and not space.bounded_above.any():
            return np.asarray(self.total + self.np_random.normal(size=space.shape), space.dtype)
        space.seed(int(self.np_random.integers(2**31)))
        return space.sample()


class Picky(Drifting):
    """Draws new masks at each step, gives them through `source`, and raises on an illegal action.

    An episode's last mask is all false, as in board games. The env cannot be pickled.
    """

    def __init__(self, source="info", observation_space=None, action_space=None, length=7):
        seen = Box(0, 1, (2,)) if observation_space is None else observation_space
        super().__init__(seen, Discrete(4, start=-1) if action_space is None else action_space, length)
        self.seen, self.source, self.lock = seen, source, threading.Lock()
        self.sizes = [size for size, _ in _choices(self.action_space, self.action_space.sample())]
        if source == "observation" and self.sizes:
            self.observation_space = Dict(seen=seen, action_mask=MultiBinary(sum(self.sizes)))
        if source == "method" and self.sizes:
            self.action_masks = lambda: self.mask.tolist()

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info()

    def _obs(self):
        self.masks = [self.np_random.random(size) < 0.3 for size in self.sizes]
        for mask in self.masks:
            mask[self.np_random.integers(len(mask))] = True
            mask &= self.t < self.length
        self.mask = np.concatenate([[], *self.masks]).astype(np.int8)
        seen = self.observe(self.seen)
        return seen if self.observation_space is self.seen else {"seen": seen, "action_mask": self.mask}

    def reward(self, action):
        chosen = [index for _, index in _choices(self.action_space, action)]
        assert all(mask[index] for mask, index in zip(self.masks, chosen, strict=True)), "an illegal action"
        return float(sum(chosen))

    def info(self):
        masks = {"action_mask": self.mask} if self.source == "info" and self.sizes else {}
        return masks | {"cost": self.mask[:1].sum()}


def _choices(space, action):
    """For each choice that can be masked: how many options it has, and which one `action` takes."""
    if isinstance(space, Dict | Tuple):
        keys = space.keys() if isinstance(space, Dict) else range(len(space))
        return [choice for key in keys for choice in _choices(space[key], action[key])]
    if isinstance(space, Discrete | MultiDiscrete):
        sizes = space.n if isinstance(space, Discrete) else space.nvec
        return list(zip(np.ravel(sizes).tolist(), np.ravel(action - space.start).tolist(), strict=True))
    return []


class Recall(Counter):
    """Shows -1 or 1 at the first step and then 0. The last step pays for the action 0 or 1 that matches."""

    def observe(self):
        if self.t == 0:
            self.cue = int(self.np_random.integers(2))
        return 0 if self.t else 2 * self.cue - 1

    def reward(self, action):
        return float(self.t == self.length - 1 and action == self.cue)


class Numbered(Counter):
    """Observes (the episode's random number, its length, t), and notes in `taken` each step that is taken."""

    observation_space = Box(0, 2**24, (3,))
    taken = set()  # noqa: RUF012

    def observe(self):
        if self.t == 0:
            self.number, self.length = self.np_random.integers(2**24), self.np_random.integers(1, 30)
            self.truncate = bool(self.number % 2)
        return np.array([self.number, self.length, self.t], np.float32)

    def reward(self, action):
        self.taken.add(tuple(self.last.tolist()))
        return 1.0


class Drawn(Counter):
    """Its frames are 5 x 7, and 50 brighter at each step."""

    metadata = {"render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode=None, length=3):
        super().__init__(length)
        self.render_mode = render_mode

    def render(self):
        return np.full((5, 7, 3), 50 * self.t, np.uint8) if self.render_mode == "rgb_array" else None


class BrightSide(Counter):
    """One step. Shows a picture whose first or last half is brighter, and pays for saying which."""

    def __init__(self, shape, dtype="uint8"):
        super().__init__(length=1)
        self.observation_space = Box(0, 255, tuple(shape), dtype)

    def observe(self):
        self.side = self.np_random.integers(2)
        picture = self.np_random.integers(50, size=self.observation_space.shape)
        np.array_split(picture, 2, axis=1)[self.side][:] += 200
        return picture.astype(self.observation_space.dtype)

    def reward(self, action):
        return float(action == self.side)


class Costly(Counter):
    """Costs t / 2 a step. The first is the int 0, which a vector env would take as the dtype of all."""

    def __init__(self, length=3, six_values=False, truncate=False):
        super().__init__(length, truncate)
        self.six_values = six_values

    def step(self, action):
        cost = self.t / 2 if self.t else 0
        obs, reward, terminated, truncated, info = super().step(action)
        if self.six_values:
            return obs, reward, cost, terminated, truncated, info
        return obs, reward, terminated, truncated, info | {"cost": cost}


class Offers(Counter):
    """Each step offers 1, 2, 3 or 4. Taking the offer earns it, and costs `price`."""

    def __init__(self, length=8, price=1.0):
        super().__init__(length)
        self.price = price

    def observe(self):
        return int(self.np_random.integers(1, 5))

    def reward(self, action):
        self.cost = self.price * action
        return float(self.last[0] * action)

    def info(self):
        return {"cost": self.cost}


class Faulty(Counter):
    """At its `at`-th step, on `on_rank`, spoils `field`: with `value`, by raising, or by dying."""

    def __init__(self, field, at, value="nan", on_rank=0):
        super().__init__(length=5)
        self.field, self.at, self.value, self.on_rank = field, at, value, on_rank

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        if self.total != self.at or rank() != self.on_rank:
            return obs, reward, terminated, truncated, info
        if self.field == "raise":
            raise KeyError("the simulator broke", threading.Lock())  # which cannot be pickled
        if self.field == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        spoilt = {self.field: float(self.value)}
        obs = np.array([spoilt.get("observation", obs[0])], np.float32)
        return obs, spoilt.get("reward", reward), terminated, truncated, {"cost": spoilt.get("cost", 0.0)}


class Signalling(gym.Wrapper):
    """CartPole. If SIGNAL is set, as "NAME step rank", it sends that to its own process once.

    A fourth word makes it then "hang", or kill the process's "children".
    """

    sent = False

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.total = 0

    def step(self, action):
        self.total += 1
        name, at, on_rank, *then = os.environ.get("SIGNAL", "none 0 0").split()
        if (self.total, rank(), Signalling.sent) == (int(at), int(on_rank), False):
            Signalling.sent = True
            os.kill(os.getpid(), getattr(signal, name))
            if "children" in then:
                for child in (children := psutil.Process().children(recursive=True)):
                    child.kill()
                psutil.wait_procs(children, timeout=5)
            if "hang" in then:
                Path("hanging").touch()
                time.sleep(600)
        return self.env.step(action)


class Unseeded(Counter):
    """Draws from a generator of its own, which a replay cannot put back."""

    def __init__(self):
        super().__init__(length=7)
        self.own = np.random.default_rng()

    def observe(self):
        return self.own.random()


class GlobalRandom(Counter):
    def observe(self):
        return np.random.random()


class LengthBySeed(Constant):
    """An episode from an even seed lasts 1 step, and one from an odd seed 100."""

    def reset(self, *, seed=None, options=None):
        self.length = 1 if seed is None or seed % 2 == 0 else 100
        return super().reset(seed=seed)


class ByRank(Counter):
    """Rank 0 sees 0, earns 0 and never finishes an episode. Rank 1 sees 10, earns 10 and finishes after 3 steps."""

    def __init__(self):
        super().__init__(length=3 if rank() else 10**9)

    def observe(self):
        return 10.0 * rank()

    def reward(self, action):
        return 10.0 * rank()

    def info(self):
        return {"cost": rank()}


class Witness(Counter):
    """Writes the first draw of its own generator, and of the global one, to the file `draws`."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        if seed is not None:
            with Path("draws").open("a") as file:
                file.write(f"{self.np_random.random()}\n{np.random.random()}\n")
        return result


def vector(mode, num_envs=2, env=Counter, **kwargs):
    return gym.vector.SyncVectorEnv([lambda: env(**kwargs)] * num_envs, autoreset_mode=mode)
