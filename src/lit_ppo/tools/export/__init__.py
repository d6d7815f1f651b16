"""A policy as a graph that runs without lit_ppo. It is traced through the same `act` as training, and then checked."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch.distributions import Distribution

from lit_ppo.networks.policy import Policy
from lit_ppo.runs.storage.trust import untrusted
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.trees import to_serializable
from lit_ppo.tools.export.actor import ExportedActor
from lit_ppo.tools.export.formats import FORMATS

GREEDY = "--deterministic true exports the greedy policy."


class Exported(NamedTuple):
    content: bytes
    description: str  # of its inputs and outputs


def export_policy(policy: Policy, kind: str) -> dict[str, Exported]:
    """Return a file in one of the `FORMATS` for each team that acts."""
    files = {}
    for team, actor_critic in policy.actor_critics.items():
        if actor_critic.actor is None:
            continue
        actor = ExportedActor(actor_critic, samples=not policy.rules.deterministic).eval()
        with _quietly():
            with _blaming_own_parts(actor):
                graph = FORMATS[kind](actor, policy.spec.teams.get(team))
            if not actor.acts_as(graph.run, actor_critic):
                raise BadInput(
                    "The exported graph does not act as the policy does, so nothing was written. Your own encoder, "
                    "memory or head must read its batch size as x.shape[0] rather than len(x), not branch on its "
                    f"inputs, and draw random numbers only in a head's noise method. {GREEDY}"
                )
        files[team] = Exported(graph.content, actor.describe())
    return files


@contextmanager
def _quietly() -> Iterator[None]:
    log_level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # the exporters warn and log about their internals
    Distribution.set_default_validate_args(False)  # its checks branch on data, which cannot be traced
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(log_level)
        Distribution.set_default_validate_args(__debug__)


@contextmanager
def _blaming_own_parts(actor: ExportedActor) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each exporter has errors of its own
        keys = [key for key, _ in untrusted({"model.network": to_serializable(actor.policy.config.network)})]
        if not (keys or actor.samples):
            raise
        what = " or ".join(keys) or "This head's sampling"
        advice = f" {GREEDY}" if actor.samples else ""
        raise BadInput(f"{what} cannot be exported ({one_line(error.__cause__ or error)}).{advice}") from error
