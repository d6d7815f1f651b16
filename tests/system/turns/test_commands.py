import sys
from functools import reduce
from itertools import product
from operator import xor
from pathlib import Path

import numpy as np
import pytest
import yaml

from examples.own_game import Nim
from lit_ppo import RolloutDataModule, load_agent
from tests import toy_games
from tests.helpers import ROOT, TINY, cli, fit, run
from tests.system.tools.test_export import Runtime, exported

DOCTOR = "doctor --steps 60 --data.num_envs 2 --data.rollout_steps 16"


class ForgetsToAccumulate(toy_games.Higher):
    def _accumulate_rewards(self):
        pass


class Unseeded(toy_games.Brawl):
    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng()
        super().reset()


@pytest.mark.parametrize(
    "options",
    [
        "--config kuhn",
        "--config connect_four",
        "--data.env tests.toy_games.Brawl --config overlays/lstm --data.chunk_length 3 --data.multi_agent.teams each",
    ],
)
def test_doctor_passes_a_sound_game(options, capsys):
    cli(DOCTOR.replace("doctor", f"doctor {options}"))
    output = capsys.readouterr().out
    assert all(text in output for text in ("play_test passes", "It will be exact", "Minibatches give the log-probs"))
    assert "Ready to train" in output and "From -" in output  # although the players' rewards may sum to 0


@pytest.mark.parametrize(
    ("env", "code", "text"),
    [
        ("tests.toy_games.Higher --data.env_kwargs.masks [[1,1,1],[0,0,0]]", 1, "the player 'player_1' at step 2"),
        ("tests.integration.turns.test_games.Refuses", 1, "by the player 'player_1' at step 2"),
        (f"{__name__}.ForgetsToAccumulate", 0, "reward returned by last is not the accumulated"),
        (f"{__name__}.Unseeded", 1, "ignores its seed"),
    ],
)
def test_doctor_finds_a_games_fault(env, code, text, capsys):
    cli(f"{DOCTOR} --data.env {env}", code)
    assert text in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("network", [{"memory": "lstm"}, {"encoder": "board", "shared": True}])
def test_the_exported_graph_plays_each_seat_as_the_agent_does(network):
    agent = exported(network, env="pettingzoo.classic.tictactoe.tictactoe")
    env = RolloutDataModule.load_from_checkpoint("a.ckpt").make_env()
    (path,) = Path("out").iterdir()
    runtimes = {player: Runtime(path) for player in env.possible_agents}
    env.reset()
    while not any(env.terminations.values()):
        player, observation = env.agent_selection, env.last()[0]
        action = agent.act({player: observation})[player]
        assert runtimes[player].act(observation, {}, env.action_space(player)) == action
        env.step(action)


@pytest.mark.parametrize(("preset", "shown"), [("tictactoe", ". . ."), ("kuhn", "Your move (0 1)")])
def test_a_person_plays_a_checkpoint_in_the_terminal(preset, shown):
    fit(f"--config {preset} {TINY} --trainer.max_epochs 1 --run_dir run")
    moves = "\n".join(["no", *map(str, list(range(9)) * 5)])
    output = run([sys.executable, ROOT / "examples/play.py", "run/checkpoints/last.ckpt", "--seat", "1"], input=moves)
    assert shown in output and "not a legal move" in output and "with a return of" in output.splitlines()[-1]


def test_a_video_shows_a_game_against_the_opponent(capsys):
    fit(f"--config tictactoe {TINY} --trainer.max_epochs 1 --run_dir run --data.env_kwargs.screen_height 100")
    cli("test --ckpt_path run/checkpoints/last.ckpt --episodes 2 --video game.mp4")
    assert 6 <= int(capsys.readouterr().out.split("Wrote ")[1].split()[0]) <= 10 and Path("game.mp4").stat().st_size


def test_the_kuhn_preset_is_the_overlay():
    preset, overlay = (
        yaml.safe_load((ROOT / f"configs/{name}.yaml").read_text()) for name in ("kuhn", "overlays/self_play")
    )
    del preset["data"]["env"]
    assert preset == overlay


def test_the_overlay_learns_to_win_every_position_of_a_small_nim_that_can_be_won():
    game = "--data.env examples.own_game.Nim --data.env_kwargs '{heaps: 2, stones: 3}' --evaluation.episodes 0"
    fit(f"--config overlays/self_play {game} --data.total_steps 60000 --wandb.mode disabled --run_dir run")
    agent, env = load_agent("run/checkpoints/last.ckpt"), Nim(2, 3)
    for heaps, player in product(product(range(4), repeat=2), env.possible_agents):
        if reduce(xor, heaps):
            env.reset()
            env.left = np.array(heaps)
            info = {"action_mask": (np.arange(3) < env.left[:, None]).ravel()}
            env.step(agent.act({player: env.observe(player)}, {player: info})[player])
            assert reduce(xor, env.left) == 0
