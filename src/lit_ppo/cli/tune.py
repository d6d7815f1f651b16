"""`tune`: searching for the best settings, and choosing among the finalists on fresh seeds."""

from argparse import Namespace
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from lit_ppo.cli.classes import RunClasses
from lit_ppo.cli.experiment import AFTER_A_PAUSE, Experiment
from lit_ppo.cli.fit import Fit
from lit_ppo.cli.resume import FREE_KEYS
from lit_ppo.cli.scoring import Scoring
from lit_ppo.cli.spelling import kinds_of
from lit_ppo.cli.stacking import COMMAND_LINE, Settings, find_config
from lit_ppo.networks.policy import ALL_TEAMS
from lit_ppo.runs.building import make_referee
from lit_ppo.runs.loading import load_policy
from lit_ppo.runs.storage.files import digest
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.runs.storage.yaml_files import read_config
from lit_ppo.support.errors import BadInput, TrainingError, count, plural
from lit_ppo.support.seeding import Stream, derive_seed
from lit_ppo.support.sharing import without_credentials
from lit_ppo.tools.experiments.grid import CONFIG, MAX_SEED
from lit_ppo.tools.experiments.results import Finalist, earlier_runs, write_best
from lit_ppo.tools.experiments.search import no_score_for_rivals, search
from lit_ppo.tools.experiments.space import DEFAULT_SPACE, Space, describe_space, extremes, read_space
from lit_ppo.tools.experiments.study import Study

FRESH_SEEDS = 1000  # they start this far above the trials' seed, which leaves the low seeds for a final comparison
START = "start"
EPISODES = 50  # the default for evaluation.episodes here, since 10 miss the rare episodes in which a policy fails
GAMES = 100  # between two finalists, on each fresh seed


def tune(options: Namespace, classes: RunClasses) -> int:
    rest = [f"--evaluation.episodes={EPISODES}", *options.rest]
    experiment = Experiment(rest, options.output, options.jobs or 1, classes)
    settings = experiment.settings({})
    if settings.values.get("evaluation.episodes") == 0:
        raise BadInput("tune compares trials by their evaluations, but evaluation.episodes is 0.")
    if settings.values.get("ckpt_path"):
        raise BadInput("A resumed run keeps its seed, and tune needs fresh ones. --init_from starts from its weights.")
    seed = count("seed_everything", settings.values.get("seed_everything", 0), 0, MAX_SEED - 2 * FRESH_SEEDS)
    experiment.keep_defaults_of(earlier_runs(options.output / "trials"))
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


def _checked_space(experiment: Experiment, settings: Settings, path: Path | None, seed: int) -> Space:
    """Read the space, and check its extremes. The default space leaves out the keys that options or a subclass set."""
    fixed = {key for key, source in settings.sources.items() if source == COMMAND_LINE}
    if not (path or experiment.classes.are_plain):
        start = experiment.output / "check" / START
        experiment.check({start: {}}, seed)
        fixed |= DEFAULT_SPACE.keys() - dict(settings.flatten(experiment.checked[start].config))
    if settings.values.get("data.minibatch_size"):
        fixed.add("data.num_minibatches")
    default = {key: choices for key, choices in DEFAULT_SPACE.items() if key in experiment.types.keys() - fixed}
    tree = read_config(path, experiment.text_keys) if path else default
    floats = {key for key, hint in experiment.types.items() if float in kinds_of(hint) and int not in kinds_of(hint)}
    try:
        space = read_space(tree, experiment.text_keys, floats)
        variants = extremes(space) if path else extremes(space)[:1]  # our own upper ends need not suit every config
        for variant in variants:
            experiment.settings(variant)
    except BadInput as error:
        raise BadInput(f"{path}: {error}" if path else str(error)) from error
    by_folder = {experiment.output / "check" / str(index): variant for index, variant in enumerate(variants)}
    experiment.check(by_folder, seed, further=_refuse_rivals)
    experiment.copy_configs(variants)
    return space


def _config_hashes(space: Space) -> dict[str, str]:
    """Return a hash of what each config file in the space says."""
    names = [name for name in getattr(space.get(CONFIG), "choices", ()) if name != "null"]
    contents = (repr(without_credentials(read_config(find_config(name)))) for name in names)
    return {f"config {index + 1} of the space": digest(text.encode())[:12] for index, text in enumerate(contents)}


def _shared(settings: Settings) -> dict[str, Any]:
    """Return the settings that must be equal for two trials' scores to be comparable."""
    values = {key: value for key, value in settings.values.items() if key not in settings.of_base}
    given = {"seed_everything": 0} | values | {f"--{key}={text}": "given" for key, text in settings.raw}
    free = {key for key in given if FREE_KEYS.fullmatch(key.partition("=")[0].strip("-")) or key == "run_dir"}
    free -= {key for key in given if key.startswith(("data.total_steps", "evaluation."))} - {"evaluation.video"}
    return {key: value for key, value in given.items() if key not in free}


def _choose(experiment: Experiment, study: Study, options: Namespace) -> bool:
    """Train the best trials and the starting config on fresh seeds, and write best.yaml, unless a run pauses."""
    if not (best := study.best(options.finalists)):
        raise TrainingError(
            f"No trial has completed, so there is nothing to choose. Their logs are in {options.output / 'trials'}. "
            "Fix the cause, and then give a larger --trials."
        )
    if elsewhere := len(study.trials()) - study.ended():
        print(f"{plural(elsewhere, 'trial')} in other folders had not ended. Run this again later to count them too.")
    first_seed = study.seed + FRESH_SEEDS + 1
    seeds = range(first_seed, first_seed + options.fresh_seeds)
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
    whole = [finalist for finalist in finalists.values() if finalist.is_whole]
    finalists |= {finalist.folder: finalist for finalist in _play_each_other(whole, experiment.classes)}
    print("\nThe mean evaluation return on the fresh seeds [and its 95% interval]:", *finalists.values(), sep="\n  ")
    start = finalists.pop(folder / START)
    if not (sound := [finalist for finalist in finalists.values() if finalist.is_whole]):
        raise TrainingError("Every finalist failed on a fresh seed. Run the command again, or with more --finalists.")
    winner = max(sound, key=Finalist.rank)
    sources = experiment.settings(variants[winner.folder]).sources
    write_best(options.output / "best.yaml", winner, start, {key for key in sources if sources[key] != "WANDB_MODE"})
    print(f"Wrote {options.output / 'best.yaml'}, from {winner.folder.name}.")
    if start.is_whole and start.rank() >= winner.rank():
        print("It is no better than the starting config. Try more trials, or another space.")
    return True


def _refuse_rivals(built: Fit) -> None:
    """Play a few episodes with the untrained policy, so that rivals are refused before the search begins."""
    if not built.run_config["evaluation"]["team"]:
        make_referee(built.model.policy).probe(built.datamodule.open_envs())
        if advice := built.model.policy.env_notes.needs_a_team:
            raise no_score_for_rivals(advice)


def _play_each_other(finalists: list[Finalist], classes: RunClasses) -> list[Finalist]:
    """In a turn-based game, give each finalist its margin over the others, since all may beat a random player."""

    def checkpoint(finalist: Finalist, seed: int) -> Path:
        return RunFolder(finalist.folder / str(seed)).last

    if len(finalists) < 2 or not (first := checkpoint(finalists[0], finalists[0].seeds[0])).exists():
        return finalists
    policy = load_policy(first, trust=True)[0]
    if not make_referee(policy).takes_opponent or policy.rules.opponent == "self":
        return finalists
    classes = RunClasses(classes.model, classes.datamodule)  # so that the datamodule makes the envs, as in training
    margins = defaultdict(list)
    for one, other in combinations(finalists, 2):
        for seed in one.seeds:
            opponent = str(checkpoint(other, seed))
            start = derive_seed(seed, Stream.OPPONENT)
            # Both sample, so that the games differ. They take turns in every seat, whichever team is named.
            scoring = Scoring(checkpoint(one, seed), [], classes, True, opponent, deterministic=False, team=ALL_TEAMS)
            margin = fmean(score.stats["margin"] for score in scoring.play(range(start, start + GAMES)))
            margins[one.folder].append(margin)
            margins[other.folder].append(-margin)
    return [replace(finalist, margin=fmean(margins[finalist.folder])) for finalist in finalists]
