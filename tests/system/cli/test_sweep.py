import os
import shlex
import signal
import sys
from pathlib import Path

import pytest
import yaml

from tests.experiments import Command
from tests.helpers import (
    TINY,
    assert_same_run,
    checkpoint,
    cli,
    fit,
    refusal,
    rows,
    run,
    shown_on_a_terminal,
    wandb_records,
)

SHORT = f"{TINY} --data.total_steps 96"
PAID = f"{SHORT} --data.env tests.experiments.Paid"
FATAL = f"{SHORT} --data.env tests.experiments.Fatal --evaluation.episodes 1 --checkpoint.every_seconds 0"


def config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def runs_in(folder):
    return sorted(path.parent.relative_to(folder).as_posix() for path in Path(folder).rglob("run.json"))


def test_each_combination_trains_as_fit_would_and_is_reported():
    grid = "--grid model.network.hidden_sizes=[4,4],[8] model.learning_rate=1e-2,3e-4"
    cli(f"sweep {SHORT} --seeds 1,4 {grid} --jobs 2 --output out")
    assert len(runs_in("out")) == 8
    fit(f"{SHORT} --model.network.hidden_sizes [4,4] --model.learning_rate 3e-4 --seed_everything 4 --run_dir alone")
    assert_same_run("alone", "out/model.learning_rate=0.0003/model.network.hidden_sizes=%5B4,4%5D/4")
    assert Path("out/report.md").read_text().count("| 2 | 96 |") == 4 and Path("out/curves.png").exists()


def test_run_again_it_trains_only_what_is_new_and_refuses_other_settings(capsys):
    sweep = f"sweep {PAID} --output out"
    cli(f"{sweep} --seeds 1 --grid data.env_kwargs.pay=1")
    before = Path("out/data.env_kwargs.pay=1/1/output.log").read_text()
    cli(f"{sweep} --seeds 1-2 --grid data.env_kwargs.pay=1,2")
    assert "4 runs in out/, of which 1 finished earlier" in capsys.readouterr().out and len(runs_in("out")) == 4
    assert Path("out/data.env_kwargs.pay=1/1/output.log").read_text() == before

    message = refusal(capsys, f"{PAID} --output out --seeds 9 --grid data.env_kwargs.pay=1 --data.gamma 0.5", "sweep")
    assert "data.gamma 0.995, not 0.5" in message and "Give a new --output" in message


def test_variants_that_differ_only_in_a_callback_are_reported_apart():
    Path("watched.yaml").write_text("trainer: {callbacks: [LearningRateMonitor]}")
    cli(f"sweep {PAID} --seeds 1-2 --grid config=null,watched.yaml --output out")
    assert Path("out/report.md").read_text().partition("## Runs")[0].count("| 2 | 96 |") == 2


def test_a_paused_sweep_says_so_and_goes_on(capsys):
    cli(f"sweep {PAID} --seeds 1 --output out --trainer.max_epochs 1")
    assert "1 run paused" in capsys.readouterr().out and len(rows("out/1")) == 1
    cli(f"sweep {PAID} --seeds 1 --output out")
    assert "out/1 finished" in capsys.readouterr().out and len(rows("out/1")) == 3


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return tmp_path_factory.mktemp("undisturbed")


@pytest.mark.parametrize(
    ("how", "code"),
    [
        ("SIGKILL group", -signal.SIGKILL),
        ("SIGKILL parent", -signal.SIGKILL),
        ("SIGTERM parent", 143),
        ("SIGINT group", 130),
    ],
)
def test_a_sweep_that_is_killed_twice_ends_as_an_undisturbed_one(how, code, undisturbed):
    sweep = f"sweep {FATAL} --seeds 1-2 --grid model.learning_rate=1e-3,1e-2"
    cli(f"{sweep} --output {undisturbed}")
    assert [Command(f"{sweep} --output out", FATAL=f"{how} 60 240").wait() for _ in range(3)] == [code, code, 0]
    assert runs_in("out") == runs_in(undisturbed) and len(runs_in("out")) == 4
    for name in runs_in("out"):
        assert_same_run(f"out/{name}", undisturbed / name)
    assert Path("out/curves.csv").read_bytes() == (undisturbed / "curves.csv").read_bytes()
    assert "Resuming from" in Path("out/model.learning_rate=0.001/1/output.log").read_text()


def test_a_run_that_fails_is_named_and_the_others_finish(capsys):
    sweep = f"sweep {PAID} --seeds 1 --grid data.env_kwargs.breaks=true,false --output out"
    cli(sweep, code=1)
    output, errors = capsys.readouterr()
    assert "out/data.env_kwargs.breaks=true/1 failed: " in output and "the cable came loose" in output
    assert "1 of 2 runs failed" in errors and "breaks=true/1" in errors and "breaks=false" not in errors
    assert len(rows("out/data.env_kwargs.breaks=false/1")) == 3
    assert "failed, at 33%" in Path("out/report.md").read_text()
    Path("mended").touch()
    cli(sweep)
    assert len(rows("out/data.env_kwargs.breaks=true/1")) == 3


def test_a_run_that_is_killed_ends_no_other():
    command = Command(f"sweep {FATAL} --seeds 1-2 --output out", FATAL="SIGKILL run 5")
    assert command.wait() == 1 and "out/1 failed: It was killed" in command.log.read_text()
    assert len(rows("out/2")) == 3 and Path("out/report.md").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--grid model.learning_rat=1,2", "Did you mean model.learning_rate?"),
        ("--grid model.learning_rate=1,fast", "must be a number"),
        ("--grid model.learning_rate=1,-1", "With model.learning_rate=-1: model.learning_rate must be"),
        ("--grid data.env_kwargs.gravty=1,2", "gravty"),
        ("--grid config=cartpole,cartpol", "Did you mean cartpole?"),
        ("--grid model.learning_rate=", "needs a key and its values"),
        ("--grid seed_everything=1,2", "seed_everything cannot be varied"),
        ("--seeds 5-1", "empty range"),
        ("--seeds 1-1000000", "1,000,000 runs"),
        (
            "--seeds 1 " + " ".join(f"--grid data.env_kwargs.k{i}=0,1,2,3,4,5,6,7,8,9" for i in range(6)),
            "1,000,000 runs",
        ),
        ("--ckpt_path a.ckpt", "keeps its seed"),
        ("--jobs 0", "--jobs must be"),
        ("--job 2", "Did you mean --jobs?"),
        ("--output file", "file is a file"),
        ("--slurm job.sh --grid trainer.devices=1,2", "the same number for trainer.devices"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, cause, capsys):
    Path("file").touch()
    assert cause in refusal(capsys, f"{SHORT} --output out {arguments}", "sweep")


def test_a_grid_of_config_files_comes_after_the_other_files_and_before_the_later_options():
    Path("base.yaml").write_text("data: {gamma: 0.5, gae_lambda: 0.5}")
    Path("mine.yaml").write_text("data: {gamma: 0.6, passes: 7}")
    cli(f"sweep --config base.yaml {PAID} --seeds 1 --grid config=null,mine.yaml --output out")
    found = [config(f"out/config={name}/1")["data"] for name in ("null", "mine.yaml")]
    assert [(own["gamma"], own["gae_lambda"], own["passes"]) for own in found] == [(0.5, 0.5, 2), (0.6, 0.5, 2)]


def test_a_config_that_is_edited_meanwhile_changes_no_run():
    Path("mine.yaml").write_text("data: {gamma: 0.6}")
    Path("editing.py").write_text(
        "from pathlib import Path\nfrom tests.toy_envs import Counter\n"
        "class Env(Counter):\n    def reward(self, action):\n"
        "        return Path('mine.yaml').write_text('data: {gamma: 0.1}')"
    )
    cli(f"sweep --config mine.yaml {SHORT} --data.env editing.Env --seeds 1-2 --output out")
    assert "0.1" in Path("mine.yaml").read_text() and config("out/2")["data"]["gamma"] == 0.6


def test_its_runs_are_separate_wandb_runs_of_one_group():
    os.environ["WANDB_RUN_ID"] = "shared"
    cli(f"sweep {PAID} --wandb.mode offline --seeds 1-2 --grid data.gamma=0.9 --jobs 2 --output lr-study")
    files = sorted(Path("lr-study").rglob("*.wandb"))
    started = [next(record.run for record in wandb_records(path) if record.HasField("run")) for path in files]
    assert [(own.run_group, own.display_name) for own in started] == [
        ("lr-study", f"data.gamma=0.9/{n}") for n in (1, 2)
    ]
    assert started[0].run_id != started[1].run_id
    assert [sum(record.HasField("history") for record in wandb_records(path)) for path in files] == [3, 3]


def test_runs_at_the_same_time_get_different_gpus_and_the_sweep_itself_starts_no_cuda():
    """A process cannot use CUDA if the one that it was forked from has."""
    script = (
        "import os, sys, torch\nparent, real = os.getpid(), torch.cuda.is_available\n"
        "torch.cuda.is_available = lambda: real() if os.getpid() != parent else sys.exit('CUDA was started')\n"
        "from lit_ppo.cli import main\nsys.exit(main())"
    )
    words = [sys.executable, "-c", script, *shlex.split(f"sweep {PAID} --seeds 1-3 --jobs 3 --output out")]
    run(words, env=os.environ | {"CUDA_VISIBLE_DEVICES": "4,7"})
    assert sorted(path.read_text() for path in Path().glob("gpus-*")) == ["4", "4", "7"]


def test_a_scripts_own_class_is_swept_on_two_ranks_with_workers():
    Path("mine.py").write_text(
        "import sys\nfrom lit_ppo import PPO\nfrom lit_ppo.cli import main\n"
        "class Mine(PPO):\n"
        "    def __init__(self, own: int = 0, **kwargs):\n        super().__init__(**kwargs)\n"
        "sys.exit(main(model_class=Mine))"
    )
    options = f"{SHORT} --config overlays/ddp --data.vectorization async --data.total_steps 128"
    run([sys.executable, "mine.py", *shlex.split(f"sweep {options} --seeds 1 --grid model.own=3 --output out")])
    saved = checkpoint("out/model.own=3/1")
    assert (saved["model_class"], saved["run"]["config"]["model"]["own"]) == ("Mine", 3)
    assert [row["env_steps"] for row in rows("out/model.own=3/1")] == [64, 128]


def test_a_terminal_gets_one_bar():
    words = [sys.executable, "-m", "lit_ppo", *shlex.split(f"sweep {PAID} --seeds 1-2 --output out")]
    shown = shown_on_a_terminal(words)
    assert "1/2 runs" in shown and "\r\x1b[K[2/2] out/2 finished." in shown and "steps/s" not in shown


def slurm_task(index, srun, code=0):
    stand_ins = f'srun() {{ {srun}; }}\nscontrol() {{ echo "$@"; }}\n'
    variables = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": str(index)}
    return run(["bash", "-c", stand_ins + Path("job.sh").read_text()], code, env=os.environ | variables, cwd="/")


def test_a_task_of_the_job_array_trains_the_run_that_the_sweep_would(capsys):
    name = "it's $(touch hacked) `touch hacked`"
    sweep = f"sweep {PAID} --seeds 1-2 --grid data.env_kwargs.pay=1,2 --wandb.name {shlex.quote(name)} --output 'o ut'"
    cli(f"{sweep} --jobs 3 --slurm job.sh")
    assert "#SBATCH --array=0-3%3\n" in Path("job.sh").read_text() and not Path("o ut").exists()
    assert slurm_task(3, '"$@"') == ""
    assert runs_in("o ut") == ["data.env_kwargs.pay=2/2"] and not Path("hacked").exists()
    assert config("o ut/data.env_kwargs.pay=2/2")["wandb"]["name"].startswith(name)
    assert slurm_task(1, "return 143", code=143) == "requeue 7_1\n"
    cli(sweep)
    assert "4 runs in o ut/, of which 1 finished earlier" in capsys.readouterr().out
