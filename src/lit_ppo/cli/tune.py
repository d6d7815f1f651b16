"""Search for the settings with the highest evaluation return, and write them to best.yaml.

It takes the options of `fit`, such as --config FILE. The best trials are trained again on fresh seeds, and the one
with the highest mean return wins, or in a game the one that beats the others.
If you run the same command again, the search continues. It needs the tune extra.
"""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lit_ppo.cli.config_file import find_config
from lit_ppo.cli.options import FIT_OPTIONS, Options
from lit_ppo.cli.settings import COMMAND_LINE, Settings
from lit_ppo.cli.values import kinds_of
from lit_ppo.runs.storage.outputs import digest
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.runs.storage.yaml_files import read_config
from lit_ppo.support.errors import BadInput, TrainingError, count, plural
from lit_ppo.support.imports import require
from lit_ppo.support.sharing import without_credentials
from lit_ppo.tools.experiments.grid import CONFIG, MAX_RUNS, MAX_SEED

if TYPE_CHECKING:
    from lit_ppo.cli.experiment import Experiment
    from lit_ppo.tools.experiments.space import Space
    from lit_ppo.tools.experiments.study import Study

FRESH_SEEDS = 1000  # they start this far above the trials' seed, which leaves the low seeds for a final comparison
START = "start"
EPISODES = 50  # the default for evaluation.episodes here, since 10 miss the rare episodes in which a policy fails


def tune(arguments: list[str], model_class: Any, datamodule_class: Any) -> int:
    parser = Options("tune", __doc__)
    parser.add_experiment()
    parser.add_count("--trials", 50, "How many trials to run in all, counting earlier ones.", high=MAX_RUNS)
    parser.add_path("--space", metavar="FILE", help="A YAML file with the choices or the range to search for each key.")
    meaning = "The database or file that holds the Optuna study. Machines can share it. (default: DIR/study.log)"
    parser.add_argument("--storage", metavar="URL", help=meaning)
    meaning = "The study's name in the storage. (default: lit_ppo)"
    parser.add_argument("--study", default="lit_ppo", metavar="NAME", help=meaning)
    parser.add_count("--finalists", 3, "How many of the best trials to train again.", high=100)
    parser.add_count("--fresh_seeds", 5, "How many fresh seeds to train each finalist on.", high=100)
    options, rest = parser.read(arguments, others=(*FIT_OPTIONS, "--ckpt_path", "--print_config"))
    parser.refuse(rest, "--run_dir", instead="--output")
    require("tune", "optuna")

    from lit_ppo.cli.experiment import AFTER_A_PAUSE, Experiment
    from lit_ppo.tools.experiments.search import search
    from lit_ppo.tools.experiments.space import describe_space
    from lit_ppo.tools.experiments.study import Study

    rest = [f"--evaluation.episodes={EPISODES}", *rest]
    experiment = Experiment(rest, options.output, options.jobs or 1, model_class, datamodule_class)
    settings = experiment.settings({})
    if settings.values.get("evaluation.episodes") == 0:
        raise BadInput("tune compares trials by their evaluations, but evaluation.episodes is 0.")
    if settings.values.get("ckpt_path"):
        raise BadInput("A resumed run keeps its seed, and tune needs fresh ones. --init_from starts from its weights.")
    seed = count("seed_everything", settings.values.get("seed_everything", 0), 0, MAX_SEED - 2 * FRESH_SEEDS)
    space = _checked_space(experiment, settings, options.space, seed)
    storage = options.storage or str(options.output / "study.log")
    study = Study(options.output, storage, options.study, space, _shared(settings), seed)
    study.check_source(_config_hashes(space))

    print(f"Searching in {plural(options.trials, 'trial')} on seed {seed}:\n{describe_space(space)}", flush=True)
    with experiment.pool() as pool:
        paused = search(study, options.trials, pool, partial(experiment.job, seed=seed))
    with study.alone():
        study.write_table(options.output / "trials.csv")
        if paused or not _choose(experiment, study, options):
            print(f"Some runs have paused, so nothing is chosen yet. {AFTER_A_PAUSE}")
    return 0


def _checked_space(experiment: "Experiment", settings: Settings, path: Path | None, seed: int) -> "Space":
    """Read the space, and check its extreme values. The default space leaves out the keys that options have set."""
    from lit_ppo.cli.contests import refuse_rivals
    from lit_ppo.tools.experiments.space import DEFAULT_SPACE, extremes, read_space

    fixed = {key for key, source in settings.sources.items() if source == COMMAND_LINE}
    if settings.values.get("data.minibatch_size"):
        fixed.add("data.num_minibatches")
    default = {key: own for key, own in DEFAULT_SPACE.items() if key in experiment.types.keys() - fixed}
    tree = read_config(path, experiment.text_keys) if path else default
    floats = {key for key, hint in experiment.types.items() if float in kinds_of(hint) and int not in kinds_of(hint)}
    try:
        space = read_space(tree, experiment.text_keys, floats)
        variants = extremes(space) if path else extremes(space)[:1]  # our own upper ends need not suit every config
        for variant in variants:
            experiment.settings(variant)
    except BadInput as error:
        raise BadInput(f"{path}: {error}" if path else str(error)) from error
    by_folder = {experiment.output / "check" / str(index): own for index, own in enumerate(variants)}
    experiment.check(by_folder, seed, further=refuse_rivals)
    experiment.copy_configs(variants)
    return space


def _config_hashes(space: "Space") -> dict[str, str]:
    """Return a hash of what each config file in the space says."""
    names = [name for name in getattr(space.get(CONFIG), "choices", ()) if name != "null"]
    contents = (repr(without_credentials(read_config(find_config(name)))) for name in names)
    return {f"config {index + 1} of the space": digest(text.encode())[:12] for index, text in enumerate(contents)}


def _shared(settings: Settings) -> dict[str, Any]:
    """Return the settings that must be equal for two trials' scores to be comparable."""
    from lit_ppo.cli.resume import FREE_KEYS

    given = {"seed_everything": 0} | settings.values | dict.fromkeys(settings.raw, "given")
    free = {key for key in given if FREE_KEYS.fullmatch(key.partition("=")[0].strip("-")) or key == "run_dir"}
    free -= {key for key in given if key.startswith(("data.total_steps", "evaluation."))} - {"evaluation.video"}
    return {key: value for key, value in given.items() if key not in free}


def _choose(experiment: "Experiment", study: "Study", options: Namespace) -> bool:
    """Train the best trials and the starting config on fresh seeds, and write best.yaml, unless a run pauses."""
    from lit_ppo.cli.contests import play_each_other
    from lit_ppo.tools.experiments.finalists import Finalist, write_best

    if not (best := study.best(options.finalists)):
        raise TrainingError(
            f"No trial has completed, so there is nothing to choose. Their logs are in {options.output / 'trials'}. "
            "Fix the cause, and then give a larger --trials."
        )
    if elsewhere := len(study.trials()) - study.ended():
        print(f"{plural(elsewhere, 'trial')} in other folders had not ended. Run this again later to count them too.")
    seeds = range(first := study.seed + FRESH_SEEDS + 1, first + options.fresh_seeds)
    folder = options.output / "finalists"
    variants = {folder / f"trial-{trial.number}": study.variant(trial) for trial in best}
    variants[folder / START] = {}
    print(f"\nTraining the best trials and the starting config on {plural(len(seeds), 'fresh seed')}.")
    experiment.check(variants, seeds[0])
    failed, paused = experiment.train(variants, seeds)
    if paused:
        return False
    experiment.check_runs(variants)  # the code may have been edited while they trained
    experiment.report(variants)
    if unfinished := [path for path in failed if "failed" not in RunFolder(path).metadata()]:
        raise TrainingError(f"The machine stopped {unfinished[0]}. Once that is mended, run the command again.")

    finalists = {path: Finalist.read(path, seeds, failed) for path in variants}
    play_each_other([own for own in finalists.values() if own.is_whole], experiment.classes["datamodule_class"])
    print("\nThe mean evaluation return on the fresh seeds [and its 95% interval]:", *finalists.values(), sep="\n  ")
    start = finalists.pop(folder / START)
    if not (sound := [own for own in finalists.values() if own.is_whole]):
        raise TrainingError("Every finalist failed on a fresh seed. Run the command again, or with more --finalists.")
    winner = max(sound, key=Finalist.rank)
    sources = experiment.settings(variants[winner.folder]).sources
    write_best(options.output / "best.yaml", winner, start, {key for key in sources if sources[key] != "WANDB_MODE"})
    print(f"Wrote {options.output / 'best.yaml'}, from {winner.folder.name}.")
    if start.is_whole and start.rank() >= winner.rank():
        print("It is no better than the starting config. Try more trials, or another space.")
    return True
