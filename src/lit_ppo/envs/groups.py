"""Which groups of a Dict observation the actor sees, unless `data.actor_keys` or `data.critic_keys` says."""

from collections.abc import Mapping

import gymnasium as gym
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv

from lit_ppo.envs.adapter import spec_of
from lit_ppo.envs.spaces.masks import KEY
from lit_ppo.support.errors import BadInput

ACTOR_KEYS = "actor_keys"  # in an env's metadata: the groups that its task registers for the actor
ACTOR_GROUPS = ("policy", "actor")
CRITIC_GROUPS = ("critic", "privileged_state")  # the second is MuJoCo Playground's name
OTHER_USES = ("teacher", "rnd_state", KEY)  # rsl_rl's two other groups, and the action mask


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
