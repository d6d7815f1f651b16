"""What can be told of an env from outside: its wrappers, its spaces, its abilities and its observation groups."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import gymnasium as gym
from gymnasium.spaces import Dict
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit

from lit_ppo.envs.spaces.layout import Spec
from lit_ppo.envs.spaces.masks import MASK_KEY
from lit_ppo.support.errors import BadInput

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

GymEnv = gym.Env | VectorEnv
AnyEnv: TypeAlias = "GymEnv | ParallelEnv | AECEnv"

ABILITIES = "lit_ppo/abilities"  # in a vector env's metadata, which its wrappers pass on
FOR_SCORING = "lit_ppo/for_scoring"  # in the metadata: nothing is learnt from this env, so less has to be refused
ACTOR_KEYS = "actor_keys"  # in an env's metadata: the groups that its task registers for the actor
ACTOR_GROUPS = ("policy", "actor")
CRITIC_GROUPS = ("critic", "privileged_state")  # the second is MuJoCo Playground's name
OTHER_USES = ("teacher", "rnd_state", MASK_KEY)  # rsl_rl's two other groups, and the action mask


class Abilities(NamedTuple):
    """The defaults are those of a vector env of which nothing is known."""

    # `data.vectorization` made it of single envs, as `sync` or `async`. So any number can be made, and each can wait
    # and replay its episode. `Adapter` has checked their results, and passes on only the infos that were asked for.
    has_separate_envs: bool = False
    seeds_each_env: bool = False  # `reset` takes a list of seeds, each of which decides one env's start
    can_be_made_again: bool = True  # false if a process can hold only one


def abilities_of(envs: VectorEnv) -> Abilities:
    is_gymnasiums = isinstance(envs.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    return envs.metadata.get(ABILITIES) or Abilities(seeds_each_env=is_gymnasiums)


@runtime_checkable
class SeparateEnvs(Protocol):
    """What a vector env with `has_separate_envs` offers."""

    def call(self, name: str, /) -> tuple:
        """Return each env's attribute, or the result of its method."""

    def call_each(self, name: str, arguments: Sequence[tuple]) -> None:
        """Call each env's method with its own arguments."""


def separate_envs(env: object) -> SeparateEnvs | None:
    """Return the vector env inside the wrappers, if it `has_separate_envs`."""
    if isinstance(env, VectorEnv) and abilities_of(env).has_separate_envs and isinstance(env.unwrapped, SeparateEnvs):
        return env.unwrapped
    return None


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
    if separate := separate_envs(env):
        return separate.call("time_limit")[0]
    spec = getattr(env.unwrapped, "spec", None)
    limits: list[int | None] = [layer._max_episode_steps for layer in layers_of(env) if isinstance(layer, TimeLimit)]
    limits.append(getattr(spec, "kwargs", {}).get("max_num_frames_per_episode"))  # Atari's
    if isinstance(env, VectorEnv):
        limits.append(getattr(env.unwrapped, "max_episode_steps", None) or getattr(spec, "max_episode_steps", None))
    return min(filter(None, limits), default=None)


def is_for_scoring(env: GymEnv) -> bool:
    return FOR_SCORING in (env.metadata or ())


def name_of(env: GymEnv) -> str:
    """Return the class of the user's own env, inside any wrappers."""
    inner = (env.envs[0] if isinstance(env, SyncVectorEnv) else env).unwrapped
    return type(users_own(inner)).__name__


def users_own(env: AnyEnv) -> object:
    """Return the PettingZoo env or the simulator that one of our adapters holds, or else the env itself."""
    held = vars(env).get("pettingzoo_env" if isinstance(env, gym.Env) else "simulator")
    return env if held is None else held


def spec_of(env: GymEnv) -> Spec:
    spec = Spec(space_of(env, "observation"), space_of(env, "action"))
    for kind in ("observation", "action"):
        if getattr(spec, kind) is None:
            prefix = "single_" if isinstance(env, VectorEnv) else ""
            raise BadInput(f"data.env: {type(env).__name__} must set {prefix}{kind}_space to a Gymnasium space.")
    return spec


def replace_method(env: AnyEnv, name: str, method: Callable[..., object]) -> None:
    setattr(env, name, method)


def actor_groups(env: gym.Env | VectorEnv) -> list[str]:
    """Return the groups that the actor sees. An empty list means the whole observation."""
    space = spec_of(env).observation
    groups = list(space) if isinstance(space, Dict) else []
    if registered := [name for name in groups if name in (env.metadata or {}).get(ACTOR_KEYS, ())]:
        return registered
    for_critic = [name for name in groups if name in CRITIC_GROUPS]
    if not (for_critic or isinstance(env, VectorEnv)):  # in a single env, `actor` may be a thing in its world
        return []
    for_actor = [name for name in groups if name in ACTOR_GROUPS]
    if not for_actor:
        return [name for name in groups if name not in for_critic] if for_critic else []
    if unclear := [name for name in groups if name not in (*for_actor, *for_critic, *OTHER_USES)]:
        raise BadInput(
            f"data.env has the observation group {' and '.join(map(repr, unclear))} beside {for_actor[0]!r}, and does "
            f"not say whether the actor may see it. Set data.actor_keys to [{', '.join(for_actor + unclear)}] if it "
            f"may, or to [{', '.join(for_actor)}] if only the critic should."
        )
    return for_actor


def registered_for_actor(obs_groups: object) -> list[str]:
    """Read rsl_rl's `obs_groups`, which lists the groups of the `actor`, or in older versions of the `policy`."""
    groups = obs_groups if isinstance(obs_groups, Mapping) else {}
    return list(groups.get("actor") or groups.get("policy") or ())
