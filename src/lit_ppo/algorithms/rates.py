"""Learning rates that remember their value from before annealing."""

from typing import Any


class ScaledRate(float):
    """A learning rate after annealing, which also keeps the `base` rate that a user, scheduler or callback set.

    `group["lr"] *= 0.5` scales both, so that annealing is never applied twice.
    """

    base: float

    @classmethod
    def of(cls, value: float, base: float) -> "ScaledRate":
        rate = cls(value)
        rate.base = base
        return rate

    def __mul__(self, other: Any) -> Any:
        return self.of(float(self) * other, self.base * other) if type(other) in (int, float) else float(self) * other

    def __truediv__(self, other: Any) -> Any:
        return self.of(float(self) / other, self.base / other) if type(other) in (int, float) else float(self) / other

    __rmul__ = __mul__


def base_of(rate: Any) -> float:
    return rate.base if isinstance(rate, ScaledRate) else float(rate)


def with_plain_rates(tree: Any, key: Any = None) -> Any:
    """Turn rates into floats for a checkpoint. A parameter group gets its base, since a resume anneals it again."""
    if type(tree) is dict:
        return {name: with_plain_rates(node, name) for name, node in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(with_plain_rates, tree))
    if isinstance(tree, ScaledRate):
        return tree.base if key == "lr" else float(tree)
    return tree
