"""The datamodule still calls this. `idle_features.py` checks the info keys."""

from typing import Any

from lit_ppo.core.types import Row


class EnvWarnings:
    has_checked_info_keys = False

    def check(self, data: Any, row: Row) -> None:
        pass
