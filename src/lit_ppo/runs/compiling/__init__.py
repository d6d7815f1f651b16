"""`model.compile`: which parts of an epoch run as compiled loops. Each traces the code that an eager run executes."""

from collections.abc import Callable, Hashable
from copy import deepcopy
from typing import TYPE_CHECKING, Any, TypeGuard

from pytorch_lightning import Trainer
from torch import Generator, nn

from lit_ppo.envs.tensor_env import TensorVectorEnv
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.collector import Collector
from lit_ppo.rollout.minibatches import Stack, count_chunks
from lit_ppo.rollout.plan import Plan
from lit_ppo.rollout.roller import Actor
from lit_ppo.runs.compiling import obstacles
from lit_ppo.runs.compiling.acting import CompiledAct, CompiledScan, call_compiled
from lit_ppo.runs.compiling.graphs import unshared
from lit_ppo.runs.compiling.parts import KEEPS_CHANGING, Part
from lit_ppo.runs.compiling.updates import Batches, UpdateLoop
from lit_ppo.seams import RolloutSource
from lit_ppo.support.distributed import gather, warn_once
from lit_ppo.support.trees import Tree
from lit_ppo.types import AnyBatch, Batch, ReplayBatch, Step

if TYPE_CHECKING:
    from lit_ppo.module import PPO

SETTLED = 8  # epochs for which an unplanned shape must have lasted before it is compiled
STACKED_STEPS = 2**20  # the most steps that one stack of several passes holds the indices of


class Compiler:
    """In this base class, everything runs eagerly."""

    def actor(self, policy: Policy, generator: Generator) -> Actor:
        """Start an epoch, and return its actor."""
        return Actor(policy, generator)

    def evaluate(self, function: Callable[..., Tree], policy: ActorCritic, step: Step, *rest: object) -> Tree:
        """Call a function that runs the networks on a piece of a rollout."""
        return function(policy, step, *rest)

    def passes_to_stack(self, rollout: Batch) -> int:
        return 0

    def takes(self, batch: AnyBatch) -> TypeGuard[ReplayBatch]:
        """Return whether to give this single batch to `train`, as every stack is."""
        return False

    def train(self, batches: Batches) -> None:
        raise NotImplementedError


class Compiling(Compiler):
    """Which path a part takes never depends on when the process started, or a resumed run would round differently."""

    def __init__(self, model: "PPO", plan: Plan, collector: Collector) -> None:
        self.model = model
        self.plan = plan
        self._collector = collector
        self._parts: dict[str, Part] = {}
        self._loops: dict[tuple[Part, Hashable], UpdateLoop] = {}
        self._shapes: dict[str, tuple[list[int], int]] = {}  # each team's last, and for how many epochs it has lasted
        self._can_act = self._can_update = False  # in this epoch
        envs = collector.roller.envs
        self._modules = nn.ModuleDict({"model": model})
        if isinstance(envs, TensorVectorEnv):
            self._modules["env"] = envs.simulator
        classes = {cls for part in self._modules.modules() for cls in type(part).__mro__}
        self._classes = [cls for cls in classes if not cls.__module__.startswith(("torch.", "pytorch_lightning."))]
        self._methods: list[object] = []
        self._edit = obstacles.of_edited_source()
        self._scan = CompiledScan(self._modules, self._part("the rollout"))

    def actor(self, policy: Policy, generator: Generator) -> Actor:
        self._drop_graphs_of_replaced_methods()
        hook = obstacles.to_acting(self._modules)
        obstacle = next(filter(None, gather(hook or self._edit or obstacles.to_updates(self.model, self.plan))), "")
        self._can_act = not hook
        self._can_update = not obstacle
        if obstacle:
            self._part("the updates").say_eager(obstacle)
        if hook:
            self._part("acting").say_eager(hook)
            return Actor(policy, generator)
        has_own_source = type(self._collector.source).collect is not RolloutSource.collect
        act = CompiledAct(policy, self._part("acting"), self.plan.num_envs, is_wary=has_own_source)
        return Actor(policy, generator, act, self._scan)

    def evaluate(self, function: Callable[..., Tree], policy: ActorCritic, step: Step, *rest: object) -> Tree:
        """Compile only for the size that most pieces have."""
        size = min(self._planned_steps(policy.team), self.plan.targets_for(policy).value_batch_size)
        if not self._can_act or step.first.shape != (size,):
            return function(policy, step, *rest)
        part = self._part("the values", policy.team)
        return call_compiled(part, step.action_mask is None, function, policy, *unshared((step, *rest)))

    def passes_to_stack(self, rollout: Batch) -> int:
        plan, team = self.plan, rollout.step.team
        part = self._part("the updates", team)
        if not self._can_update or part.given_up:
            return 0
        if not self._has_settled(rollout):
            part.say_eager(f"a rollout's size changes. Each size is compiled once it has lasted {SETTLED} epochs.")
            return 0
        is_even = count_chunks(rollout, plan.chunk_length) % plan.minibatches[team] == 0
        if not is_even or obstacles.acts_between_passes(self.model):
            return 1
        most = min(STACKED_STEPS // rollout.loss_weight.numel(), plan.passes)
        return next((passes for passes in range(most, 0, -1) if plan.passes % passes == 0), 1)

    def takes(self, batch: AnyBatch) -> TypeGuard[ReplayBatch]:
        if not (isinstance(batch, ReplayBatch) and self._can_update):
            return False
        is_long = batch.memory is not None and len(batch.step.first) > obstacles.LONGEST_CHUNK
        return all(gather(batch.is_full and not is_long))  # until it is full, its size changes at each epoch

    def train(self, batches: Batches) -> None:
        form: Hashable
        if isinstance(batches, Stack):
            part = self._part("the updates", batches.flat.step.team)
            form = (batches.chunks.steps.shape, batches.flat.step.action_mask is None)
        else:
            part = self._part("the replay's updates", batches.step.team)
            form = (batches.step.first.shape, batches.step.action_mask is None, batches.min_advantage)
        if (part, form) not in self._loops:
            self._loops[part, form] = UpdateLoop(self.model, part, form)
        self._loops[part, form].train(batches)

    def state_dict(self) -> dict[str, Any]:
        """Return what took several epochs to find out. A resume finds any other reason to be eager at once."""
        eager = [name for name, part in self._parts.items() if part.given_up == KEEPS_CHANGING]
        traced = {name: deepcopy(part.traced) for name, part in self._parts.items()}
        return {"eager": eager, "traced": traced, "shapes": dict(self._shapes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._shapes = dict(state["shapes"])
        for name, traced in state["traced"].items():
            self._part(name).traced.update(deepcopy(traced))
        for name in state["eager"]:
            self._part(name).give_up(KEEPS_CHANGING)

    def drop_unfinished(self) -> None:
        """Do nothing, since no graph depends on episodes."""

    def _drop_graphs_of_replaced_methods(self) -> None:
        """torch's checks notice a changed value, but not a function that is put on a class."""
        methods = [member for cls in self._classes for member in vars(cls).values() if callable(member)]
        if methods != self._methods:
            self._methods = methods
            for part in self._parts.values():
                part.graphs.clear()

    def _has_settled(self, rollout: Batch) -> bool:
        """Return whether rollouts of this shape are likely to come again, on all ranks."""
        team, shape = rollout.step.team, list(rollout.loss_weight.shape)
        earlier, epochs = self._shapes.get(team, (shape, 0))
        epochs = epochs + 1 if shape == earlier else 1
        self._shapes[team] = (shape, epochs)
        is_steady = epochs >= SETTLED or rollout.loss_weight.numel() == self._planned_steps(team)
        return all(theirs == (shape, True) for theirs in gather((shape, is_steady)))

    def _planned_steps(self, team: str) -> int:
        return self.plan.rollout_steps * self.plan.num_envs * self.model.policy.spec.streams[team][1]

    def _part(self, name: str, team: str = "") -> Part:
        name = f"{name} of {team}" if team else name
        if name not in self._parts:
            self._parts[name] = Part(name, self._collector.roller.device)
        return self._parts[name]


def choose_compiler(model: "PPO", plan: Plan, collector: Collector, trainer: Trainer) -> Compiler:
    has_tensor_env = isinstance(collector.roller.envs, TensorVectorEnv)
    is_long = not trainer.fast_dev_run and obstacles.repays(model, plan, trainer.world_size, has_tensor_env)  # type: ignore[attr-defined]
    if model.compiles == "false" or (model.compiles == "auto" and not is_long):
        return Compiler()
    if obstacle := next(filter(None, gather(obstacles.to_everything(collector.roller.device))), ""):
        warn_once(f"model.compile leaves everything to run eagerly: {obstacle}")
        return Compiler()
    return Compiling(model, plan, collector)
