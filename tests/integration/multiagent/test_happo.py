import pytest
import torch

from lit_ppo import PPO
from tests import toy_teams
from tests.helpers import Spy, train

HAPPO = {"method": "happo", "fixed_order": True}


@pytest.mark.parametrize(
    ("memory", "data"),
    [
        (None, {"chunk_length": 1}),
        ("gru", {"chunk_length": 2}),
        ("gru", {"chunk_length": 5}),
        (None, {"whole_episodes": True, "rollout_steps": 3, "total_steps": 12}),  # some stored log-probs are old
    ],
)
def test_every_sampler_carries_the_factor_from_the_weights_after_each_turn(memory, data):
    """The first of three agents leaves at step 3. Each minibatch holds the whole rollout."""

    class Marked(toy_teams.Crew):
        def reset(self, seed=None, options=None):
            self.mark = torch.rand(()).item()
            return super().reset(seed)

        def observe(self, i):
            return super().observe(i) * [0, 1] + [self.mark, 0]

    def by_step(batch, values):
        active = batch.step.active
        return dict(zip(map(tuple, batch.step.obs["obs"][active].tolist()), values[active].tolist(), strict=True))

    class Watch(Spy):
        def on_train_epoch_start(self, trainer, module):
            self.before, self.after, self.advantages = {}, {}, {}

        def log_probs(self, module, batch):
            return by_step(batch, module.policy(batch.step, batch.memory).distribution.log_prob(batch.action))

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch.action:
                self.before.setdefault(batch.step.team, self.log_probs(module, batch))
                self.advantages[batch.step.team] = by_step(batch, batch.advantage)
            else:
                self.critic = sorted((batch.target - batch.value)[batch.step.active].tolist())

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch.action:
                self.after[batch.step.team] = self.log_probs(module, batch)

    model = PPO(learning_rate=0.02, anneal=False, normalize_values=False, network={"memory": memory})
    sizes = {"num_envs": 2, "rollout_steps": 5, "passes": 3, "num_minibatches": 1, "total_steps": 20} | data
    spans = {"spans": [(0, 3), (0, 5), (0, 5)]}
    train(model, watch := Watch(), env=Marked, env_kwargs=spans, multi_agent=HAPPO, normalize_advantages=False, **sizes)

    def ratio(agent, step):
        return torch.tensor(watch.after[agent].get(step, 0) - watch.before[agent].get(step, 0)).exp().item()

    assert any(abs(ratio("crew_0", step) - 1) > 0.02 for step in watch.before["crew_0"])
    plain = {step: value / ratio("crew_0", step) for step, value in watch.advantages["crew_1"].items()}
    assert sorted(plain.values()) == pytest.approx(watch.critic, rel=1e-4)
    for step, value in plain.items():
        assert watch.advantages["crew_0"].get(step, value) == pytest.approx(value, rel=1e-4)
        expected = value * ratio("crew_0", step) * ratio("crew_1", step)
        assert watch.advantages["crew_2"][step] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("fixed_order", "orders"), [(True, 1), (False, 6)])
def test_each_agent_has_all_its_passes_in_turn_in_a_fresh_order_and_the_critic_comes_last(fixed_order, orders):
    data = {"num_envs": 1, "rollout_steps": 5, "passes": 2, "num_minibatches": 1, "total_steps": 150}
    train(None, spy := Spy(), env=toy_teams.Crew, multi_agent=HAPPO | {"fixed_order": fixed_order}, **data)
    epochs = [tuple(batch.step.team for batch in epoch) for epoch in spy.batches]
    assert all(epoch[::2] == epoch[1::2] and epoch[-1] == "critic" and len(set(epoch)) == 4 for epoch in epochs)
    assert len(set(epochs)) == orders
