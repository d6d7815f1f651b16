import re

from tests.helpers import TINY, command, rows, run, shown_on_a_terminal


def test_output_to_a_file_is_plain_lines_with_no_warnings_or_tips():
    first, network, *middle, last = run(f"{TINY} --wandb.mode offline --run_dir run").splitlines()
    assert first == "Training on CartPole-v1 with 2 envs, in run"
    assert network == "Network, one each for actor and critic: obs: 4 numbers -> MLP [8]"
    line = r" *\d+%  \d+/320 steps, (return [\d.]+, )?eval [\d.]+, [\d,]+ steps/s, \d\d:\d\d left"
    assert len(middle) == 10 and all(re.fullmatch(line, text) for text in middle)
    score = re.fullmatch(r"Finished 320 steps in \d+ s. Score ([\d.]+) over 2 .* The run is in run", last)[1]
    assert float(score) == rows("run")[-1]["eval/return"]


def test_a_terminal_gets_one_bar_over_env_steps():
    screen = shown_on_a_terminal(command(TINY))
    _, _, bar, closing = (line.split("\r")[-1] for line in screen.removesuffix("\r\n").split("\r\n"))
    assert re.match(r"100%\|.+\| 320/320 steps, return .* steps/s, 00:00 left", bar)
    assert closing.startswith("Finished")
