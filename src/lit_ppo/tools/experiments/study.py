"""A search's trials, in an Optuna storage. Several processes may share it, and each may be killed at any moment."""

import secrets
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.distributions import CategoricalDistribution
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from lit_ppo.runs.storage.files import csv_bytes, digest, write_atomically, write_output
from lit_ppo.runs.storage.provenance import source_hash
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.imports import with_current_paths
from lit_ppo.support.seeding import Stream, derive_seed
from lit_ppo.support.sharing import shareable_setting, without_credentials
from lit_ppo.tools.experiments.grid import Variant
from lit_ppo.tools.experiments.pruning import cutoffs_from, pruned_at
from lit_ppo.tools.experiments.results import Result
from lit_ppo.tools.experiments.space import Space

NEW_STUDY = "Give a new --output, and in a shared storage a new --study."
RANGE = "the range of "  # before a key of the space, in the study's settings

RECORD_START = b'{"op_code"'


class Study:
    """An Optuna study. A running trial belongs to the folder with its checkpoints, and to the process with its lock.

    Args:
        folder: The search's output folder.
        location: A database's URL, or the path of a journal file.
        settings: What all trials share. A study is continued only with the same settings, space and source.
            Others may read the storage, so it holds no secret and no path.
    """

    def __init__(self, folder: Path, location: str, name: str, space: Space, settings: dict[str, Any], seed: int):
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.folder, self.space, self.seed = folder, space, seed
        self._locks: dict[int, FileLock] = {}
        try:
            self._storage = open_storage(location)
            self._study = optuna.create_study(
                storage=self._storage, study_name=name, direction="maximize", load_if_exists=True
            )
        except (SQLAlchemyError, ImportError, ValueError, KeyError, TypeError, OSError) as error:
            raise BadInput(f"--storage cannot be opened ({one_line(error)}).") from error
        self._id = self._storage.get_study_id_from_name(name)
        self._choices: dict[str, dict[str, str]] = {}  # by key, what each choice that the storage holds stands for
        self._check_same(settings)
        self.check_source({module: source_hash(module) for module in self._study.user_attrs.get("source", {})})
        self._owner = _folder_id(folder)
        has_runs = any(folder.glob("trials/*/run.json")) or any(folder.glob("finalists/trial-*/*/run.json"))
        # A folder's runs may outlast its study, when the user deletes only the journal.
        owns_runs = any(map(self._is_here, self.trials())) or (self.ended() > 0 and not (folder / "trials").exists())
        if has_runs and not owns_runs:
            raise BadInput(
                f"{folder} has the runs of another study. Give its --storage and --study, or a new --output."
            )

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states or None)

    def ended(self) -> int:
        return sum(trial.state.is_finished() for trial in self.trials())

    def unfinished_here(self) -> list[FrozenTrial]:
        return [trial for trial in self.trials(TrialState.RUNNING) if self._is_here(trial)]

    def run_folder(self, trial: FrozenTrial) -> Path:
        return self.folder / "trials" / str(trial.number)

    def take(self, limit: int, skipped: Container[int]) -> FrozenTrial | None:
        """Return an unfinished trial that no process is training, or else a new one, up to `limit` in all."""
        while True:
            for trial in self.unfinished_here():
                if trial.number not in skipped and trial.number not in self._locks and self._lock(trial):
                    return self._with_values(trial.number)
            if len(self.trials()) >= limit:
                return None
            blank = optuna.trial.create_trial(state=TrialState.RUNNING, user_attrs={"folder": self._owner})
            self._storage.create_new_trial(self._id, blank)

    def alone(self) -> FileLock:
        """Return a lock for work that only one of the folder's processes should do at a time."""
        return FileLock(self.folder / ".search.lock")

    def release(self, trial: FrozenTrial) -> None:
        self._locks.pop(trial.number).release()

    def record(self, trial: FrozenTrial, result: Result | None) -> FrozenTrial:
        """Store how the trial ended, with None for a failure. If this is interrupted, it can be done again."""
        if result is None or result.score is None:
            return self._study.tell(trial.number, state=TrialState.FAIL)
        trial_id = self._id_of(trial.number)
        stop = pruned_at(result.by_stage, trial.user_attrs["cutoffs"])
        for stage, score in result.by_stage.items():
            if stop is None or stage <= stop:
                self._storage.set_trial_intermediate_value(trial_id, stage, score)
        if not trial.constraints:
            optuna.Trial(self._study, trial_id).set_constraint("cost", result.excess if stop is None else 0.0)
        if stop is None:
            return self._study.tell(trial.number, result.score)
        return self._study.tell(trial.number, state=TrialState.PRUNED)

    def best(self, amount: int) -> list[FrozenTrial]:
        """Return the best completed trials that differ from each other. Those that keep a cost limit come first."""
        distinct: dict[str, FrozenTrial] = {}
        for trial in sorted(self.trials(TrialState.COMPLETE), key=lambda t: (t.constraints["cost"], -t.values[0])):
            distinct.setdefault(str(self.variant(trial)), trial)
        return list(distinct.values())[:amount]

    def variant(self, trial: FrozenTrial) -> Variant:
        stored = {key: str(trial.params[key]) for key in self.space}
        return {key: self._choices.get(key, {}).get(value, value) for key, value in stored.items()}

    def check_source(self, hashes: Mapping[str, str | None]) -> None:
        """Refuse code or config files other than those of the trials so far, and remember any that are new."""
        saved = self._study.user_attrs.get("source", {})
        hashes = {name: found for name, found in hashes.items() if found}
        for name, found in hashes.items():
            if saved.get(name, found) != found and self.trials(TrialState.COMPLETE):
                raise BadInput(f"{name} was edited since the study's trials were trained with it.\n{NEW_STUDY}")
        if saved | hashes != saved:
            self._study.set_user_attr("source", saved | hashes)

    def write_table(self, path: Path) -> None:
        rows = (
            [trial.number, trial.state.name.lower(), trial.value, *map(trial.params.get, self.space)]
            for trial in self.trials()
        )
        write_output(path, csv_bytes([["trial", "state", "eval/return", *self.space], *rows]))

    def _with_values(self, number: int) -> FrozenTrial:
        """Give a new trial its values, and then its cutoffs. After a kill, this draws the same values again."""
        trial = self._storage.get_trial(trial_id := self._id_of(number))
        if "cutoffs" not in trial.user_attrs:
            # A sampler's state is lost in a kill, so each trial has its own, which works on a copy of the study.
            sampler = optuna.samplers.TPESampler(seed=derive_seed(self.seed, Stream.SEARCH, number))
            copy = optuna.create_study(direction="maximize", sampler=sampler)
            copy.add_trials(other for other in self.trials() if "cutoffs" in other.user_attrs)
            for key, value in copy.ask({**self.space}).params.items():
                if key not in trial.params:
                    self._storage.set_trial_param(
                        trial_id, key, self.space[key].to_internal_repr(value), self.space[key]
                    )
            kept = [
                other.intermediate_values for other in self.trials(TrialState.COMPLETE) if not other.constraints["cost"]
            ]
            self._storage.set_trial_user_attr(trial_id, "cutoffs", cutoffs_from(kept))
        return self._storage.get_trial(trial_id)

    def _is_here(self, trial: FrozenTrial) -> bool:
        return trial.user_attrs.get("folder") == self._owner

    def _id_of(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)

    def _lock(self, trial: FrozenTrial) -> bool:
        self.run_folder(trial).mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.run_folder(trial) / ".trial.lock", timeout=0)
        with suppress(Timeout):
            lock.acquire()
            if any(other.number == trial.number for other in self.unfinished_here()):
                self._locks[trial.number] = lock
            else:  # its process has only just finished it
                lock.release()
        return trial.number in self._locks

    def _check_same(self, given: dict[str, Any]) -> None:
        saved = self._study.user_attrs.get("settings", {})
        # Optuna holds a range's choices as they were spelt, so those have to stay the same.
        ranges = {key: text for key, text in saved.items() if key.startswith(RANGE)}
        saved, given = with_current_paths(saved) | ranges, with_current_paths(given)
        if saved == _described({key: repr(value) for key, value in given.items()}, self.space):
            return  # this also accepts a study of format 2, which stored them as they were given
        self._choices = {
            key: _stored_choices(key, list(map(str, distribution.choices)))
            for key, distribution in self.space.items()
            if isinstance(distribution, CategoricalDistribution)
        }
        self.space = self.space | {key: CategoricalDistribution([*choices]) for key, choices in self._choices.items()}
        shared = {_stored("", key): _stored(key, value, repr) for key, value in without_credentials(given).items()}
        settings = _described(shared, self.space)
        if not self.trials():
            self._study.set_user_attr("settings", settings)
        elif changed := [key for key in settings | saved if settings.get(key) != saved.get(key)]:
            raise BadInput(
                f"The study has trials with other settings: {changed[0]} was {saved.get(changed[0], 'not set')}, and "
                f"is now {settings.get(changed[0], 'not set')}.\n{NEW_STUDY}"
            )


def _described(settings: dict[str, str], space: Space) -> dict[str, str]:
    return settings | {RANGE + key: str(distribution) for key, distribution in space.items()}


def _stored(key: str, value: Any, spell: Callable[[Any], str] = str) -> str:
    """Spell a value without its secrets. A path that is blanked still has to be told from another, by a checksum."""
    shared, with_paths = (spell(shareable_setting(key, value, is_message)) for is_message in (False, True))
    return shared if shared == with_paths else f"{shared} #{digest(with_paths.encode())[:8]}"


def _stored_choices(key: str, choices: list[str]) -> dict[str, str]:
    stored = [_stored(key, choice) for choice in choices]
    stored = [text if stored.count(text) == 1 else f"{text} ({index + 1})" for index, text in enumerate(stored)]
    return dict(zip(stored, choices, strict=True))


def _folder_id(folder: Path) -> str:
    """Return a name for the folder that stays the same if it is moved, or mounted on another machine."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".id.lock"):
        if not (path := folder / ".id").exists():
            write_atomically(path, secrets.token_hex(8).encode())
        return path.read_text()


class Journal(JournalFileBackend):
    """Drops half a record before it appends. Optuna would join the two, and could then read neither."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = FileLock(f"{path}.flock")  # Optuna's own lock would outlive a killed process by half a minute
        super().__init__(str(path), self.lock)  # type: ignore[arg-type]  # it has the two methods that Optuna calls
        with self.lock:
            lines = path.read_bytes().splitlines(keepends=True)
            # Another writer may have joined them already. Then the line ends with the whole record.
            mended = [line[max(line.rfind(RECORD_START), 0) :] for line in lines]
            if mended != lines:
                write_atomically(path, b"".join(mended))

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self.lock:
            with self.path.open("r+b") as file:
                file.seek(max(self.path.stat().st_size - 1, 0))
                if file.read() not in (b"", b"\n"):
                    file.truncate(self.path.read_bytes().rfind(b"\n") + 1)
            super().append_logs(logs)


def open_storage(location: str) -> BaseStorage:
    """Open a database by its URL, or a journal by its path."""
    if "://" in location:
        return RDBStorage(location)
    (path := Path(location).expanduser()).parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not RECORD_START.startswith(path.read_bytes()[: len(RECORD_START)]):  # Optuna would append
        raise ValueError(f"{path} is not a study's journal. For a database, give a URL such as sqlite:///{path}")
    return JournalStorage(Journal(path))
