"""`init_from` and `init_parts`: starting a new run from a checkpoint's weights and statistics."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.networks.config import NetworkConfig
from lit_ppo.networks.fine_tuning import full_prefixes, load_parts, read_prefixes, units_of, weights_under
from lit_ppo.networks.inputs import Inputs
from lit_ppo.networks.policy import Policy
from lit_ppo.runs.building import describe_mismatch, saved_wrapper_states, spec_from_dict, with_max_items
from lit_ppo.runs.storage.checkpoints import entries_under, read_checkpoint, resize_buffers, shapes_of
from lit_ppo.support.errors import BadInput, reading
from lit_ppo.support.trees import is_under


class WarmStart:
    """A checkpoint or a Hub folder that a new run starts from.

    Args:
        parts: The prefixes of the weights to take. With none, the whole policy is taken.
    """

    def __init__(self, source: str, parts: Sequence[str], trust: bool) -> None:
        self.source = source
        self.parts = read_prefixes(parts)
        self.path = Path(source).expanduser()
        try:
            self.checkpoint = read_checkpoint(self.path, trust, policy_only=True)
        except BadInput as error:
            raise BadInput(f"init_from: {error}") from error
        self.policy = self.checkpoint["policy"]

    def load(self, policy: Policy, data: RolloutDataModule) -> None:
        self.parts = full_prefixes("init_parts", policy, self.parts)
        with reading(self.path):
            problem = self._mismatch_of_parts(policy, data) if self.parts else self._mismatch(policy, data)
            if problem is not None:
                raise BadInput(f"init_from {self.path} does not fit. {problem}")
            if self.parts:
                self._load_parts(policy)
            else:
                self._load_whole(policy)

    def _mismatch(self, policy: Policy, data: RolloutDataModule) -> str | None:
        if problem := describe_mismatch(policy, with_max_items(self.policy, data.env_maker.max_items)):
            return f"{problem} init_parts takes only some of its weights."
        return self._mismatch_of_units(policy, data)

    def _mismatch_of_units(self, policy: Policy, data: RolloutDataModule) -> str | None:
        """Compare the keys that say what the critic's output means."""
        saved = self.checkpoint.get("datamodule_hyper_parameters", {})
        pairs = {f"data.{key}": (saved.get(key), getattr(data, key)) for key in ("normalize_rewards", "sign_rewards")}
        pairs["model.normalize_values"] = (self.policy["normalize_values"], policy.config.normalize_values)
        changed = (f"{key} {old}, not {new}" for key, (old, new) in pairs.items() if old not in (None, new))
        return next((f"The checkpoint has {change}." for change in changed), None)

    def _mismatch_of_parts(self, policy: Policy, data: RolloutDataModule) -> str | None:
        theirs = shapes_of(entries_under("policy.", self.checkpoint))
        ours = shapes_of(policy.state_dict())
        for name in (name for name in ours | theirs if is_under(name, self.parts)):
            if ours.get(name) != theirs.get(name):
                there, here = (list(shapes[name]) if name in shapes else "missing" for shapes in (theirs, ours))
                return f"{name}, of init_parts, is {there} in the checkpoint and {here} in this run."
        weights = weights_under(policy, self.parts)
        network = NetworkConfig(**self.policy["network"])
        for networks in policy.actor_critics.values():
            for tower in (tower for tower in networks.towers if not weights.isdisjoint(tower.layers.parameters())):
                activation = (network if tower is networks.actor else network.of_critic()).activation
                if activation != tower.network.activation:
                    return f"Its layers were trained with the activation {activation}, not {tower.network.activation}."
        has_values = any(units_of(networks, weights) for networks in policy.actor_critics.values())
        return self._mismatch_of_units(policy, data) if has_values else None

    def _load_whole(self, policy: Policy) -> None:
        """A value head that the checkpoint lacks stays as initialised, so a signal can be added."""
        self._take_wrappers(policy)
        policy.note_env(replace(policy.env_notes, hides_text=self.policy["hides_text"]))
        resize_buffers(policy, self.checkpoint, prefix="policy")
        weights = entries_under("policy.", self.checkpoint, policy)
        policy.load_state_dict({name: weights.get(name, fresh) for name, fresh in policy.state_dict().items()})

    def _load_parts(self, policy: Policy) -> None:
        spec = spec_from_dict(self.policy["spec"])
        names = {part: name for name, part in policy.named_modules()}
        inputs = {}
        for team, networks in policy.actor_critics.items():
            if team in spec.streams:
                layout = self.policy["network"]["image_layout"]
                inputs[team] = Inputs(spec.streams[team][0].leaves, layout, self.policy["normalize_observations"])
                inputs[team].load_state_dict(entries_under(f"policy.{names[networks.inputs]}.", self.checkpoint))
        if load_parts(policy, self.parts, entries_under("policy.", self.checkpoint, policy), inputs):
            self._take_wrappers(policy)

    def _take_wrappers(self, policy: Policy) -> None:
        states, needed = saved_wrapper_states(self.policy), self.policy["wrappers_needed"]
        policy.note_env(replace(policy.env_notes, wrapper_states=states, wrappers_needed=needed))
