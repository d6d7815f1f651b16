from pathlib import Path

import psutil

from lit_ppo import load_agent
from tests.helpers import TINY, fit

SIL = f"{TINY} --run_dir run --data.replay.min_size 1 --data.replay.updates 2"


def test_best_ckpt_and_load_agent_do_not_pay_for_the_replay():
    images = "--data.env tests.toy_envs.BrightSide --data.env_kwargs.shape [100,100,3] --data.replay.admit all"
    fit(f"{SIL} {images} --model.network.image_layout flat --model.network.hidden_sizes [] --data.replay.capacity 400")
    last, best = (Path(f"run/checkpoints/{name}.ckpt") for name in ("last", "best"))
    replay = 320 * 30_000
    assert replay < last.stat().st_size - best.stat().st_size < 1.05 * replay
    load_agent(best)  # for the imports
    before = psutil.Process().io_counters().read_chars
    load_agent(last)
    assert psutil.Process().io_counters().read_chars - before < replay / 10
