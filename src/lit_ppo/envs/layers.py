"""Looking through an env's wrappers."""

from collections.abc import Iterator
from typing import Any

from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit

from lit_ppo.envs.abilities import abilities_of


def indices_of(env: Any) -> range:
    """Return the indices that `layers_of` takes. Only a `SyncVectorEnv` shows the layers of several envs."""
    inner = getattr(env, "unwrapped", None)
    return range(inner.num_envs if isinstance(inner, SyncVectorEnv) else 1)


def layers_of(env: Any, index: int = 0) -> Iterator[Any]:
    """Yield the wrappers from the outside in, and then the env. In a `SyncVectorEnv`, go on with env `index`."""
    while env is not None:
        yield env
        attributes = {"env": env.envs[index]} if isinstance(env, SyncVectorEnv) else getattr(env, "__dict__", {})
        env = next((attributes[name] for name in ("env", "pettingzoo_env", "aec_env") if name in attributes), None)


def time_limit(env: Any) -> int | None:
    """Return the number of steps at which an env or a vector env says that it cuts its episodes."""
    if isinstance(env, VectorEnv) and abilities_of(env).can_replay:
        return env.call("time_limit")[0]  # type: ignore[attr-defined]
    spec = getattr(env.unwrapped, "spec", None)
    limits: list[Any] = [own._max_episode_steps for own in layers_of(env) if isinstance(own, TimeLimit)]
    limits.append(getattr(spec, "kwargs", {}).get("max_num_frames_per_episode"))  # Atari's
    if isinstance(env, VectorEnv):
        limits.append(getattr(env.unwrapped, "max_episode_steps", None) or getattr(spec, "max_episode_steps", None))
    return min(filter(None, limits), default=None)
