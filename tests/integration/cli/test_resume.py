from tests.helpers import TINY, assert_same_run, fit, rows

# A ring that wraps round before the stop, and again after it.
SIL = "--data.replay '{capacity: 70, min_size: 20, batch_size: 16, updates: 3, admit: all}'"
EVERYTHING = (
    "--data.normalize_rewards true --model.anneal_clip true --model.value_clip 0.2 --model.huber_delta 1 "
    "--model.entropy_coef 0.01 --model.target_kl 1e-5 --model.network.shared true --evaluation.deterministic false "
    "--config overlays/gru --data.chunk_length 5 --data.whole_episodes true --model.network.layer_norm true "
    f"{SIL} --config overlays/ewma --model.ewma.advantage_decay 0.5 --model.lagrangian.cost_limit 3 "
    "--evaluation.every_steps 200"
)


def test_a_run_with_every_kind_of_state_resumes_exactly():
    options = f"{TINY} {EVERYTHING} --data.env tests.toy_envs.Picky --data.total_steps 160"
    fit(f"{options} --run_dir whole")
    fit(f"{options} --run_dir run --trainer.max_epochs 3")
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert len(rows("run")) == 5
    assert_same_run("whole", "run")
