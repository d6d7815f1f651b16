"""Each example is copied to an empty folder, and run there at a small size. `test_examples.py` tests learning."""

import ast
import math
import re
import runpy
import shlex
import shutil
import sys
from copy import deepcopy
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box
from pytorch_lightning import Callback
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from torch.testing import assert_close

import lit_ppo
from lit_ppo import PPO, BadInput, Batch, Step, load_agent
from lit_ppo.support import seeding
from tests import toy_envs, toy_teams
from tests.forks import on_ranks
from tests.helpers import ROOT, TINY, Spy, assert_equal, assert_same_run, checkpoint, cli, fit, refusal, rows, train

PLUGINS = [
    *("own_head", "own_memory", "own_signal", "own_estimator", "own_schedule", "own_optimizer"),
    *("own_body", "own_critic", "next_observation", "curriculum", "phasic"),
]
SMALL = {"num_envs": 2, "rollout_steps": 16, "passes": 2, "num_minibatches": 2, "total_steps": 64}
SHORT = f"{TINY} --evaluation.episodes 0"
RESUME = "--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1"


@pytest.fixture(autouse=True)
def copied(isolated):
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    sys.path.insert(0, str(Path.cwd()))


def commands(name):
    lines = ast.get_docstring(ast.parse(Path(name).read_text())).splitlines()
    return [line.removeprefix("python ").removeprefix("-m lit_ppo ") for line in lines if line.startswith("python ")]


def script(arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", shlex.split(arguments))
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(sys.argv[0], run_name="__main__")


def whole_and_resumed(options, pause, run=fit):
    """Train into `whole` without a break, and into `run` with one. Return the checkpoint that it resumed from."""
    run(f"{options} --run_dir whole")
    run(f"{options} --run_dir run --trainer.max_epochs {pause}")
    paused = checkpoint("run")
    run(RESUME)
    assert len(rows("run")) > pause
    assert_same_run("whole", "run")
    return paused


# The rules


def test_they_are_short():
    """This counts the names that the code uses, so that comments and one idea a line cost nothing."""
    trees = {path.name: ast.parse(path.read_text()) for path in Path().glob("*.py")}
    sizes = {name: sum(isinstance(node, ast.Name) for node in ast.walk(tree)) for name, tree in trees.items()}
    assert sizes and {name: size for name, size in sizes.items() if size > 200} == {}


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_uses_only_public_names(name):
    source = Path(f"{name}.py").read_text()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lit_ppo"):
            assert node.module == "lit_ppo" and {alias.name for alias in node.names} <= set(lit_ppo.__all__)
    assert "lit_ppo." not in source
    assert not re.search(r"(def |\.)_(?!_init__|replace\()", source)  # a named tuple's `_replace` is public


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugins_command_runs_its_config(name):
    assert commands(f"{name}.py") == [f"fit --config {name}.yaml"]
    fit(f"--config {name}.yaml {TINY} --data.total_steps 32 --evaluation.max_steps 20 --run_dir run")
    assert f"{name}." in Path("run/config.yaml").read_text() and math.isfinite(rows("run")[0]["eval/return"])


# own_head and own_memory


def test_the_mixture_has_the_density_the_samples_and_the_greedy_action_of_its_two_gaussians():
    head = import_module("own_head").GaussianMixture(Box(-1, 1, (2,)), 1, components=2)
    weights, means, stds = [0.25, 0.75], [[-0.5, 0.0], [0.5, 0.25]], [[0.1, 0.2], [0.05, 0.1]]
    head.logits.bias.data, head.log_std.data = torch.tensor(weights).log(), torch.tensor(stds).log()
    head.means.bias.data = torch.tensor(means).flatten()
    distribution = head(torch.zeros(4000, 1), None)

    action, density = [0.3, 0.1], 0.0
    for weight, mean, std in zip(weights, means, stds, strict=True):
        numbers = zip(action, mean, std, strict=True)
        density += weight * math.prod(math.exp(-(((a - m) / s) ** 2) / 2) / s / math.tau**0.5 for a, m, s in numbers)
    assert distribution.log_prob(torch.tensor(action))[0].item() == pytest.approx(math.log(density), rel=1e-5)
    across = head.sample(distribution, head.noise((4000,), torch.Generator()))[:, 0]
    assert (across > 0).float().mean() == pytest.approx(0.75, abs=0.03) and across.abs().min() > 0.05
    assert head.greedy(distribution)[0].tolist() == means[1]


def test_the_lru_equals_the_papers_sum_over_the_episode_in_complex_numbers():
    lru = import_module("own_memory").LRU(3, 5, min_radius=0.7, max_radius=0.9).requires_grad_(False)
    decay = torch.complex(-lru.log_decay.exp(), lru.log_phase.exp()).exp()
    assert ((decay.abs() > 0.7) & (decay.abs() < 0.9)).all()
    write, read = torch.complex(*lru.write.weight.chunk(2)), torch.complex(*lru.read.weight.chunk(2, dim=1)).conj()
    x, starts = torch.randn(7, 2, 3), [0] * 4 + [4] * 3
    first = torch.tensor([[t == start] * 2 for t, start in enumerate(starts)])
    outputs, _ = lru(x, first, (torch.randn(2, 5), torch.randn(2, 5)))

    written = (1 - decay.abs() ** 2).sqrt() * (x.cfloat() @ write.T)
    for t, start in enumerate(starts):
        state = sum(decay ** (t - k) * written[k] for k in range(start, t + 1))
        assert_close(outputs[t], (state @ read.T).real + lru.skip(x[t]))


def test_a_policy_with_that_head_and_memory_acts_the_same_when_loaded_tested_and_exported(capsys):
    network = {"head": "own_head.GaussianMixture", "memory": "own_memory.LRU", "memory_size": 6, "hidden_sizes": [8]}
    task = {"env": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 30}}
    trainer = train(model := PPO(network=network), **SMALL, **task)
    for layer in (model.policy.heads["action"].logits, model.policy.heads["action"].means):
        layer.weight.data.normal_(std=0.3)  # so that the actions depend on what the policy sees and remembers
    trainer.save_checkpoint("a.ckpt")
    with pytest.raises(BadInput, match=r"names own_.*trust=True"):
        load_agent("a.ckpt")
    agent = load_agent("a.ckpt", trust=True)
    cli("export --ckpt_path a.ckpt --output policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")

    env, seen, actions, total = gym.make(task["env"], **task["env_kwargs"]), [], [], 0.0
    (obs, _), memory = env.reset(seed=seeding.test_seeds(0, 1).start), np.zeros((1, 12), np.float32)
    for _ in range(30):
        seen.append(torch.tensor(obs))
        actions.append(agent.act(obs))
        (exported,), memory = session.run(None, {"obs": obs[None], "memory": memory})
        assert_close(exported, actions[-1], atol=1e-4, rtol=0)
        obs, reward, *_ = env.step(actions[-1])
        total += reward

    # The trained networks see the episode as one chunk, as they would in an update.
    first = torch.arange(30)[:, None] == 0
    step = Step({"obs": torch.stack(seen)[:, None]}, first, torch.ones_like(first))
    mixture = model.policy(step, model.policy.blank_memory(1)).distribution.parts["action"]
    heaviest = mixture.mixture_distribution.probs[:, 0].argmax(-1)
    expected = 2 * mixture.component_distribution.mean[torch.arange(30), 0, heaviest].clamp(-1, 1)
    assert_close(torch.tensor(np.array(actions)), expected, atol=1e-4, rtol=0)
    assert expected.std() > 0.05
    cli("test --ckpt_path a.ckpt --episodes 1")
    assert float(re.search(r"return +mean (\S+),", capsys.readouterr().out)[1]) == pytest.approx(total, rel=1e-4)


# own_signal and next_observation


class Pushed(toy_envs.Counter):
    """Starts at 0, goes down or up by 1 as the action says, and pays nothing."""

    def reset(self, *, seed=None, options=None):
        self.position = 0.0
        return super().reset(seed=seed)

    def step(self, action):
        self.position += 2 * action - 1
        return super().step(action)

    def observe(self):
        return self.position

    def reward(self, action):
        return 0.0


def test_curiosity_pays_its_models_error_and_learns_to_tell_new_steps_from_known_ones():
    signal = {"class_path": "own_signal.Curiosity", "init_args": {"hidden_size": 8, "decay": 0.5}}
    checked = []

    class Checked(PPO):
        def estimate_advantages(self, segments, stats):
            curiosity, segment = self.signals.by_name["curiosity"][0], segments[""]
            obs, choice = segment.step.obs["obs"], segment.action["action"]
            change = curiosity.model(torch.cat([obs, torch.eye(2)[choice]], dim=-1)).squeeze(-1)
            error = (change - (2 * choice - 1)) ** 2 / 2  # at an episode's last step too, though a reset follows
            scale = (checked[-1] + error.mean()) / 2 if checked else error.mean()
            assert_close(deepcopy(curiosity).reward(segment), error / scale, atol=1e-4, rtol=1e-3)
            checked.append(scale.item())
            return super().estimate_advantages(segments, stats)

    model = Checked(0.03, normalize_observations=False, network={"hidden_sizes": [8]}, signals={"curiosity": signal})
    train(model, spy := Spy(), env=Pushed, **SMALL | {"passes": 8, "total_steps": 160})
    assert [row["curiosity/mean_error"] for row in spy.rows] == pytest.approx(checked, rel=1e-4)
    assert spy.rows[0]["signal/curiosity"] == pytest.approx(1) and spy.rows[-1]["episode/return"] == 0
    assert spy.rows[-1]["loss/curiosity"] < spy.rows[0]["loss/curiosity"] / 20
    assert all(batch.advantage.any() for batch in spy.batches[0])

    batch, curiosity = spy.batches[-1][-1], model.signals.by_name["curiosity"][0]
    reached = batch.extras["next_obs"]
    known, new = (curiosity.error(batch.step, batch.action, obs) for obs in (reached, {"obs": reached["obs"] + 2}))
    assert new.min() > 10 * known.max()


def test_the_next_observation_loss_is_the_squared_error_and_trains_the_shared_features():
    term = {"class_path": "next_observation.NextObservation", "init_args": {"weight": 2.0, "hidden_size": 8}}
    network = {"shared": True, "hidden_sizes": [8]}
    model = PPO(0.03, value_coef=0, normalize_observations=False, network=network, extra_losses={"next": term})
    train(model, spy := Spy(), env=Pushed, **SMALL | {"passes": 8, "total_steps": 160})
    assert spy.rows[-1]["loss/next"] < spy.rows[0]["loss/next"] / 10

    term = model.extra_losses.by_name["next"]
    for batch in spy.batches[-1][:2]:  # one pass, which has every episode's last step
        choice, output = batch.action["action"], model.policy(batch.step, None)
        predicted = term.predictor(torch.cat([output.features, torch.eye(2)[choice]], dim=-1)).squeeze(-1)
        loss = term(batch, output, model.policy)
        assert_close(loss, 2 * (predicted - (batch.step.obs["obs"].squeeze(-1) + 2 * choice - 1)) ** 2)
    assert all(part.any() for part in torch.autograd.grad(loss.sum(), list(model.policy.actor.parameters())))


def test_each_team_predicts_its_own_next_observation():
    model = PPO(network={"hidden_sizes": [8]}, extra_losses={"next": "next_observation.NextObservation"})
    train(model, spy := Spy(), env=toy_teams.Crew, multi_agent={"teams": "each"}, **SMALL)
    terms = model.extra_losses.by_name["next"]
    assert [term.policy for term in terms] == list(model.policy.teams.values()) and len(terms) > 1
    assert all(spy.rows[-1][f"loss/next/{team}"] > 0 for team in model.policy.teams)


# own_estimator, own_schedule and own_optimizer


@pytest.mark.parametrize(("gae_lambda", "spread"), [(1.0, 0.7), (0.8, 0.7), (0.8, 0.0)])
def test_v_trace_equals_equation_1_of_its_paper(gae_lambda, spread):
    estimator = import_module("own_estimator").VTrace(max_rho=1.5, max_c=1.1)
    estimator.gae_lambda = gae_lambda
    reward, value, log_ratio = torch.randn(6, 3), torch.randn(7, 3), spread * torch.randn(6, 3)
    discount = 0.9 * (torch.rand(6, 3) > 0.2)
    advantage, target = estimator(reward, value, discount, log_ratio)

    delta = reward + discount * value[1:] - value[:-1]
    rho, c = log_ratio.exp().clamp(max=1.5), gae_lambda * log_ratio.exp().clamp(max=1.1)
    v = [value[s] + sum((discount * c)[s:t].prod(0) * rho[t] * delta[t] for t in range(s, 6)) for s in range(7)]
    following = gae_lambda * torch.stack(v[1:]) + (1 - gae_lambda) * value[1:]
    assert_close(target, torch.stack(v[:-1]))
    assert_close(advantage, reward + discount * following - value[:-1])
    if not spread:  # on policy, it is GAE
        assert_close(advantage, target - value[:-1])


def test_v_trace_is_redone_before_each_pass_with_the_ratios_of_that_moment():
    class Recorded(import_module("own_estimator").VTrace):
        def forward(self, reward, value, discount, log_ratio):
            advantage, target = super().forward(reward, value, discount, log_ratio)
            calls.append((log_ratio, target))
            return advantage, target

    class Checker(Callback):
        def on_train_batch_start(self, trainer, model, batch, index):
            log_ratio = model.policy(batch.step, None).distribution.log_prob(batch.action) - batch.log_prob
            for given, used in zip(calls[index], (log_ratio, batch.target), strict=True):
                assert_close(given.flatten().sort().values, used.flatten().sort().values)

    calls, sizes = [], SMALL | {"passes": 3, "num_minibatches": 1, "total_steps": 32}
    train(PPO(0.01, estimator=Recorded, normalize_values=False), Checker(), **sizes)
    assert [bool(log_ratio.any()) for log_ratio, _ in calls] == [False, True, True]


def test_a_run_with_v_trace_resumes_exactly():
    whole_and_resumed(f"--config own_estimator.yaml {TINY} --data.total_steps 96 --evaluation.every_steps 96", 2)


def test_the_rate_and_the_entropy_bonus_follow_torchs_warm_up_and_cosine_across_a_resume():
    def reference(peak, warmup, end):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak)
        phases = [LinearLR(optimizer, 0.1, total_iters=warmup), CosineAnnealingLR(optimizer, 10 - warmup, end * peak)]
        scheduler = SequentialLR(optimizer, phases, [warmup])
        for _ in range(10):
            yield optimizer.param_groups[0]["lr"]
            optimizer.step()
            scheduler.step()

    whole_and_resumed(f"--config own_schedule.yaml {TINY} --evaluation.every_steps 320", 4)
    assert [row["ppo/learning_rate"] for row in rows("run")] == pytest.approx([*reference(0.002, 1, 0.0)], rel=1e-4)
    for row, coef in zip(rows("run"), reference(0.02, 2, 0.1), strict=True):
        assert row["schedule/entropy_coef"] == pytest.approx(coef, rel=1e-4)
        loss = row["loss/policy"] + 0.5 * row["loss/value"] - coef * row["loss/entropy"]
        assert row["loss/total"] == pytest.approx(loss, abs=1e-5)


def test_muon_takes_an_orthogonal_first_step_in_the_hidden_matrices_and_adam_its_own_in_the_rest():
    class Recorder(Callback):
        def on_after_backward(self, trainer, model):
            self.before = {name: (own.detach().clone(), own.grad.clone()) for name, own in model.named_parameters()}

    model = PPO(0.01, optimizer="own_optimizer.muon_and_adam", max_grad_norm=None, network={"hidden_sizes": [8, 8]})
    train(model, recorder := Recorder(), **SMALL | {"passes": 1, "num_minibatches": 1, "total_steps": 32})
    matrices = {f"policy.{tower}.layers.{index}.weight" for tower in ("actor", "critic") for index in (0, 3)}
    assert matrices < recorder.before.keys()
    for name, weight in model.named_parameters():
        start, gradient = recorder.before[name]
        step = (start - weight.detach()) / 0.01
        if name in matrices:
            # The update has the gradient's singular vectors. Five Newton-Schulz steps bring all but the smallest
            # singular values to between 0.68 and 1.2, and the result is scaled by 0.2 sqrt(the longer side).
            u, singular, vh = torch.linalg.svd(gradient, full_matrices=False)
            values = (u.T @ step @ vh.T).diagonal()[singular > 0.02 * singular[0]] / (0.2 * 8**0.5)
            assert len(values) > 1 and ((values > 0.6) & (values < 1.25)).all()
        else:
            assert_close(step, gradient / (gradient.abs() + 1e-5), atol=1e-4, rtol=0)


# curriculum and phasic


def test_the_curriculum_moves_the_goal_as_success_rises_and_goes_on_from_there_after_a_resume(caplog):
    options = f"--config curriculum.yaml {TINY} --data.rollout_source.init_args.threshold 0.2"
    whole_and_resumed(f"{options} --evaluation.every_steps 320", 4)
    assert "not exact" not in caplog.text
    passed = [row["episode/success"] > 0.2 for row in rows("run")]
    distances = [row["curriculum/distance"] for row in rows("run")]
    assert distances == (1 + np.cumsum(passed)).tolist() and distances[3] > 1 and not all(passed)

    # With another number of ranks, new episodes have to start, and they start at the distance that was reached.
    assert "not exact" in on_ranks(2, fit, f"{RESUME} --config overlays/ddp --data.total_steps 384")
    assert rows("run")[-1]["curriculum/distance"] >= distances[-1] > 2

    # The envs follow: each episode starts at the distance of its epoch.
    source = {"class_path": "curriculum.Curriculum", "init_args": {"threshold": -1}}
    train(None, spy := Spy(), env="curriculum.Homing", rollout_source=source, **SMALL | {"total_steps": 96})
    for distance, batches in enumerate(spy.batches, 1):
        starts = torch.cat([batch.step.obs["obs"][batch.step.first] for batch in batches]).abs().sum(-1)
        assert {distance} <= set(starts.tolist()) <= {distance - 1, distance}  # one may start as the last epoch ends


def test_the_auxiliary_phase_has_the_papers_loss_over_the_stored_rollouts_and_its_kl_term_holds_the_policy():
    class Checker(Callback):
        def on_train_epoch_start(self, trainer, model):
            self.old = None

        def on_train_batch_start(self, trainer, model, given, index):
            if isinstance(given, Batch):
                returns.append(model.policy.value_normalizer.inverse(given.target))
                return
            self.old = self.old or deepcopy(model.policy)
            batch, source, scale = given.data[0], given.source, model.policy.value_normalizer
            output, target = model.policy(batch.step, None), (batch.target - scale.mean) / scale.std
            p, q = (own.distribution.parts["action"].logits.softmax(-1) for own in (self.old(batch.step, None), output))
            kl = (p * (p / q).log()).sum(-1).mean()
            auxiliary = ((source.value_head(output.features)[..., 0] - target) ** 2).mean() / 2
            expected = auxiliary + source.clone_coef * kl + ((output.value - target) ** 2).mean() / 2
            assert_close(source.loss(given.data), expected, atol=1e-4, rtol=1e-4)
            steps.append((batch.target, kl.item(), auxiliary.item()))

    drift = {}
    for coef in (0.0, 30.0):
        returns, steps, settings = [], [], {"every": 2, "passes": 10, "num_minibatches": 1, "clone_coef": coef}
        sources = {"phasic": {"class_path": "phasic.AuxiliaryPhase", "init_args": settings}}
        torch.manual_seed(0)
        model = PPO(0.02, anneal=False, network={"hidden_sizes": [16]})
        train(model, Checker(), spy := Spy(), batch_sources=sources, **SMALL | {"passes": 1, "total_steps": 96})
        assert [len(batches) for batches in spy.batches] == [2, 2 + 10 * 2, 2]
        targets, kls, errors = zip(*steps, strict=True)
        assert_close(*(torch.cat(own, dim=1).sort().values for own in (targets[:2], returns[:4])))
        assert sum(errors[-2:]) < 0.7 * sum(errors[:2])
        drift[coef] = sum(kls[-6:])
    assert drift[30.0] < drift[0.0] / 3


def test_a_phasic_run_resumes_exactly_between_two_phases():
    options = f"--config phasic.yaml {TINY} --data.batch_sources.phasic.init_args '{{every: 3, passes: 1}}'"
    whole_and_resumed(f"{options} --data.total_steps 192 --evaluation.every_steps 192", 5)
    assert ["loss/phasic" in row for row in rows("run")] == [False, False, True] * 2


# Together


def test_a_head_a_memory_a_signal_optimisers_and_self_imitation_resume_exactly_on_two_ranks():
    configs = " ".join(f"--config own_{name}.yaml" for name in ("signal", "optimizer", "memory", "head"))
    options = (
        f"{configs} {TINY} --config overlays/ddp --data.wrappers [] --data.env_kwargs.max_episode_steps 11 "
        "--data.replay '{capacity: 50, min_size: 1, batch_size: 16, updates: 2, admit: all}' "
        "--model.network.memory_size 4 --data.total_steps 256 --evaluation.every_steps 128"
    )
    said = []
    paused = whole_and_resumed(options, 2, lambda arguments: said.append(on_ranks(2, fit, arguments)))
    assert "2 ranks" in said[-1] and "not exact" not in said[-1]
    whole, resumed = checkpoint("whole"), checkpoint("run")

    muon, adam = resumed["optimizer_states"]
    assert "momentum_buffer" in muon["state"][0] and "exp_avg" in adam["state"][0]
    for ours, expected in zip((muon, adam), whole["optimizer_states"], strict=True):
        assert_equal(ours["state"], expected["state"])
    for part in ("action_heads.0.means.weight", "actor.memory.log_decay", "signal_curiosity.0.model.0.weight"):
        (name,) = (name for name in resumed["state_dict"] if name.endswith(part))
        assert not torch.equal(resumed["state_dict"][name], paused["state_dict"][name])
    assert rows("run")[-1]["sil/valid_samples"] > 0 and rows("run")[-1]["signal/curiosity"] > 0

    ranks = resumed["data"]["ranks"]
    assert_equal(ranks, whole["data"]["ranks"])
    (curiosity,) = (name for name in ranks[0] if "curiosity" in name)
    first, second = (own[curiosity]["attributes"]["mean_error"] for own in ranks)
    assert first != second and (first + second) / 2 == pytest.approx(rows("run")[-1]["curiosity/mean_error"], rel=1e-4)


# The examples that have no config of their own


def test_own_env(capsys):
    cli(f"{commands('own_env.py')[0]} --steps 200")
    assert "Ready to train" in capsys.readouterr().out


def test_own_encoder():
    cli(f"{commands('own_encoder.py')[0]} {SHORT} --data.total_steps 64 --run_dir run")
    assert checkpoint("run")["state_dict"]["policy.actor.encoder.module.mix.weight"].shape == (16, 3)
    cli("test --ckpt_path run/checkpoints/last.ckpt --episodes 1")


def test_extra_loss():
    cli(f"{commands('extra_loss.py')[0]} {SHORT} --data.total_steps 64 --run_dir run")
    assert [row["loss/smooth"] > 0 for row in rows("run")] == [True, True]


def test_own_objective(monkeypatch, capsys):
    (command,), kl = commands("own_objective.py"), {}
    for coef in (0, 1000):
        script(f"{command} {TINY} --model.kl_coef {coef} --run_dir {coef} --trainer.max_epochs 5", monkeypatch)
        kl[coef] = sum(row["ppo/approx_kl"] for row in rows(str(coef)))
    assert kl[1000] < kl[0] / 2
    resume = "--ckpt_path 1000/checkpoints/last.ckpt --trainer.max_epochs -1"
    assert f"python own_objective.py fit {resume}" in capsys.readouterr().out
    for as_plain_ppo in (resume, "--config 0/config.yaml --run_dir again"):
        assert "trained by the class PenalizedPPO" in refusal(capsys, as_plain_ppo)
    script(f"own_objective.py fit {resume}", monkeypatch)
    assert len(rows("1000")) == 10 and checkpoint("1000")["hyper_parameters"]["kl_coef"] == 1000
    fit(f"{TINY} --init_from 1000/checkpoints/last.ckpt --trainer.max_epochs 1")
    cli("report 0 runs")
    assert "model_class=PenalizedPPO" in capsys.readouterr().out
