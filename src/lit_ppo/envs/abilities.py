"""What a vector env can do, beyond what Gymnasium's interface says."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

ABILITIES = "lit_ppo/abilities"  # in a vector env's metadata, which its wrappers pass on


class Abilities(NamedTuple):
    """The defaults are those of a vector env of which nothing is known."""

    has_separate_envs: bool = False  # each is an instance of its own, so any number can be made, and each can wait
    can_replay: bool = False  # each env is a `Restorable`, which replays its episode and looks after its wrappers
    is_checked: bool = False  # `Adapter` has checked each env's results, and put any action mask in the info
    filters_infos: bool = False  # only the entries that were asked for when it was made are passed on, and no logs
    seeds_each_env: bool = False  # `reset` takes a list of seeds, each of which decides one env's start
    can_be_made_again: bool = True  # false if a process can hold only one


# The envs that `data.vectorization` puts together as `sync` or `async`.
OF_SINGLE_ENVS = Abilities(
    has_separate_envs=True, can_replay=True, is_checked=True, filters_infos=True, seeds_each_env=True
)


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


def separate_envs(envs: VectorEnv) -> SeparateEnvs:
    assert isinstance(envs.unwrapped, SeparateEnvs)
    return envs.unwrapped
