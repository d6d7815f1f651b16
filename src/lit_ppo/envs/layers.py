"""Looking through an env's wrappers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit

from lit_ppo.envs.abilities import abilities_of, separate_envs

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

GymEnv = gym.Env | VectorEnv
AnyEnv: TypeAlias = "GymEnv | ParallelEnv | AECEnv"


def space_of(env: AnyEnv, kind: str) -> gym.Space | None:
    """Return the "observation" or "action" space of one env, if it has one."""
    space = getattr(env, f"single_{kind}_space" if isinstance(env, VectorEnv) else f"{kind}_space", None)
    return space if isinstance(space, gym.Space) else None


def note(env: AnyEnv, key: str, value: object) -> None:
    """Add to an env's metadata, in a copy, since its class may share the dict."""
    env.metadata = {**(getattr(env, "metadata", None) or {}), key: value}


def indices_of(env: AnyEnv) -> range:
    """Return the indices that `layers_of` takes. Only a `SyncVectorEnv` shows the layers of several envs."""
    inner = getattr(env, "unwrapped", None)
    return range(inner.num_envs if isinstance(inner, SyncVectorEnv) else 1)


def layers_of(env: AnyEnv, index: int = 0) -> Iterator[Any]:
    """Yield the wrappers from the outside in, the env, and whatever that holds. Of a `SyncVectorEnv`, env `index`."""
    while env is not None:
        yield env
        attributes = {"env": env.envs[index]} if isinstance(env, SyncVectorEnv) else getattr(env, "__dict__", {})
        env = next((attributes[name] for name in ("env", "pettingzoo_env", "aec_env") if name in attributes), None)


def time_limit(env: GymEnv) -> int | None:
    """Return the number of steps at which an env or a vector env says that it cuts its episodes."""
    if isinstance(env, VectorEnv) and abilities_of(env).can_replay:
        return separate_envs(env).call("time_limit")[0]
    spec = getattr(env.unwrapped, "spec", None)
    limits: list[int | None] = [layer._max_episode_steps for layer in layers_of(env) if isinstance(layer, TimeLimit)]
    limits.append(getattr(spec, "kwargs", {}).get("max_num_frames_per_episode"))  # Atari's
    if isinstance(env, VectorEnv):
        limits.append(getattr(env.unwrapped, "max_episode_steps", None) or getattr(spec, "max_episode_steps", None))
    return min(filter(None, limits), default=None)
