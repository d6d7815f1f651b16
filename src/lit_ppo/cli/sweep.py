"""Train every combination of a grid on every seed, and report on them.

It takes the options of `fit`, such as --config FILE. If you run the same command again, it skips the finished runs and
resumes the others. The exit code is 1 if a run fails.
"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lit_ppo.cli.options import FIT_OPTIONS, Options
from lit_ppo.runs.storage.outputs import write_output
from lit_ppo.support.errors import BadInput, TrainingError, plural
from lit_ppo.tools.experiments.grid import folder_of, read_grid, read_seeds, variants_of

if TYPE_CHECKING:
    from lit_ppo.cli.experiment import Experiment, Variants

MOST_NAMED = 20


def sweep(arguments: list[str], model_class: Any, datamodule_class: Any) -> int:
    parser = Options("sweep", __doc__)
    parser.add_experiment()
    meaning = "The seeds to train on, such as 1,2,7 or 1-5. (default: 1-5)"
    parser.add_argument("--seeds", default="1-5", help=meaning)
    meaning = "A key of `fit` and the values to try. The key `config` takes config files. Give one for each key."
    parser.add_argument("--grid", action="extend", nargs="+", default=[], metavar="KEY=A,B", help=meaning)
    parser.add_output(
        "--slurm", ".sh", "Instead of training, write a script that trains the runs as a SLURM job array."
    )
    options, rest = parser.read(arguments, others=(*FIT_OPTIONS, "--ckpt_path", "--print_config"))
    seeds = read_seeds(options.seeds)
    parser.refuse(rest, "--run_dir", instead="--output")
    parser.refuse(rest, "--seed_everything", instead="--seeds")

    from lit_ppo.cli.experiment import AFTER_A_PAUSE, Experiment

    experiment = Experiment(rest, options.output, options.jobs or 1, model_class, datamodule_class)
    grid = read_grid(options.grid, experiment.text_keys)
    variants = {options.output / folder_of(variant): variant for variant in variants_of(grid, len(seeds))}
    for key, values in grid.items():
        for value in values:
            experiment.settings({key: value})
    if len(seeds) > 1 and ("ckpt_path" in grid or experiment.settings({}).values.get("ckpt_path")):
        raise BadInput("A resumed run keeps its seed. Give only that seed as --seeds, or use --init_from instead.")
    if options.slurm:
        return _write_script(experiment, variants, seeds, options.slurm, options.jobs)

    experiment.check(variants, seeds[0])
    experiment.copy_configs(variants.values())
    failed, paused = experiment.train(variants, seeds)
    experiment.report(variants)
    if paused:
        print(f"{plural(len(paused), 'run')} paused. {AFTER_A_PAUSE}")
    if failed:
        names = "".join(f"\n  {path}" for path in failed[:MOST_NAMED]) + ("\n  ..." if failed[MOST_NAMED:] else "")
        total = plural(len(variants) * len(seeds), "run")
        raise TrainingError(f"{len(failed)} of {total} failed. The same command tries them again.{names}")
    return 0


def _write_script(
    experiment: "Experiment", variants: "Variants", seeds: list[int], path: Path, jobs: int | None
) -> int:
    """Write the SLURM script. No env is made here, since a login node may lack what the env needs."""
    from lit_ppo.tools.experiments.slurm import script

    nodes = {experiment.settings(own).values.get("trainer.num_nodes", 1) for own in variants.values()}
    devices = {experiment.job(own, folder, 0).devices for folder, own in variants.items()}
    if len(nodes) > 1 or len(devices) > 1 or not (tasks := devices.pop()):
        raise BadInput("In a job array, all runs need the same number for trainer.devices, and for trainer.num_nodes.")
    experiment.copy_configs(variants.values(), experiment.output / "configs")
    runs = [experiment.job(own, folder / str(seed), seed) for seed in seeds for folder, own in variants.items()]
    write_output(path, script(runs, experiment.program, nodes.pop(), tasks, jobs).encode())
    output = shlex.quote(str(experiment.output))
    print(f"Wrote {path}, for {plural(len(runs), 'run')}. Submit it with the resources for one run, and then report:")
    print(f"  sbatch --time 4:00:00 {shlex.quote(str(path))}\n  python -m lit_ppo report {output} --output {output}")
    return 0
