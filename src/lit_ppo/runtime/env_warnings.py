"""Warnings about an env that can only be given once a fit has stepped it."""

from collections.abc import Iterable
from typing import Any

from lit_ppo.core.types import Row
from lit_ppo.envs.infos import ALWAYS
from lit_ppo.networks.scales import describe_reward_scale
from lit_ppo.runtime.checks import rank_zero_warning
from lit_ppo.support.distributed import gather
from lit_ppo.support.notices import warn_once


class EnvWarnings:
    """Makes each check once, at the end of the first epoch that has the data for it."""

    def __init__(self) -> None:
        self.has_checked_info_keys = self.has_checked_rewards = False

    def check(self, data: Any, row: Row) -> None:
        """Check the datamodule's episodes so far. Every rank must call this at the same point."""
        episodes = data.collector.roller.episodes
        if data.history.episodes and not self.has_checked_info_keys:
            self.has_checked_info_keys = True
            _warn_of_missing_infos(data.env_maker.info_keys, episodes.infos, row)
        low, high = episodes.reward_range
        if (low or high) and not (self.has_checked_rewards or data.sign_rewards):
            self.has_checked_rewards = True
            normalize_values = data.collector.policy.config.normalize_values
            if warning := describe_reward_scale(low, high, data.normalize_rewards, normalize_values):
                warn_once(warning)


def _warn_of_missing_infos(wanted: Iterable[str], seen: Iterable[str], row: Row) -> None:
    given = set(ALWAYS).union(*gather(list(seen)))
    for key in wanted:
        if key not in given and not row.get(f"episode/{key}"):
            rank_zero_warning(f"No env has given info[{key!r}] so far. Is its name right?")
