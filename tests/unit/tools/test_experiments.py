"""Reading seeds, grids and spaces, the rule for pruning, and the line of progress."""

import io
from contextlib import redirect_stdout

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from lit_ppo.runs.storage.yaml_files import parse_yaml
from lit_ppo.support.errors import BadInput
from lit_ppo.tools.experiments import pool
from lit_ppo.tools.experiments.grid import as_option, folder_of, read_grid, read_seeds
from lit_ppo.tools.experiments.pruning import cutoffs_from, pruned_at
from lit_ppo.tools.experiments.space import extremes, read_space


@pytest.mark.parametrize(
    ("text", "seeds"), [("1-3", [1, 2, 3]), ("7", [7]), ("0,4-5, 2", [0, 4, 5, 2]), ("1 2", [1, 2]), ("3-3", [3])]
)
def test_seeds(text, seeds):
    assert read_seeds(text) == seeds


@pytest.mark.parametrize("text", ["", "a", "-1", "1-", "1.5", "2-1", "1,1", "1-3,2", "4294967296", "0-4294967295"])
def test_bad_seeds(text):
    with pytest.raises(BadInput):
        read_seeds(text)


@pytest.mark.parametrize(
    ("entry", "values"),
    [
        ("key=1e-3,3e-4", ["0.001", "0.0003"]),
        ("key=[64, 64],[8]", ["[64,64]", "[8]"]),
        ("key={end: 0},null,gru", ["{end: 0}", "null", "gru"]),
        ("key=7,'7','a,b'", ["7", "'7'", "'a,b'"]),
        ("text=007,openspiel:kuhn_poker,'game(a=1,b=2)'", ["007", "openspiel:kuhn_poker", "game(a=1,b=2)"]),
    ],
)
def test_a_grids_values(entry, values):
    assert list(read_grid([entry], {"text"}).values()) == [values]


@pytest.mark.parametrize(
    "entries", [["key"], ["=1"], ["key=1,,2"], ["key=[1"], ["key=1e-3,0.001"], ["a=1", "a=2"], ["a=1]: [2"]]
)
def test_bad_grids(entries):
    with pytest.raises(BadInput):
        read_grid(entries, ())


SCALARS = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(allow_nan=False) | st.text()


@given(st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3)))
def test_a_value_is_read_back_as_it_was(value):
    assert parse_yaml(as_option(value, is_text=False), "the value") == value


@given(st.sets(st.text(max_size=200) | st.sampled_from(["..", "../..", "a/b", "a%2Fb", "x" * 300, "x" * 301])))
def test_each_value_gets_one_folder_of_its_own(values):
    folders = {folder_of({"key": value}) for value in values}
    assert len(folders) == len(values) and all(len(own.parts) == 1 and len(own.name) < 255 for own in folders)


def test_a_space_has_choices_and_ranges_under_dotted_or_nested_keys():
    tree = parse_yaml(
        "model.entropy_coef: {low: 0, high: 1}\n"
        "model: {learning_rate: {low: 1e-4, high: 1e-2, log: true}, network: {hidden_sizes: [[8], [4, 4], [2]]}}\n"
        "data.passes: {low: 2, high: 8, step: 2}",
        "the space",
    )
    space = read_space(tree, (), {"model.entropy_coef"})
    assert space == {
        "model.entropy_coef": FloatDistribution(0, 1),
        "model.learning_rate": FloatDistribution(1e-4, 1e-2, log=True),
        "model.network.hidden_sizes": CategoricalDistribution(["[8]", "[4,4]", "[2]"]),
        "data.passes": IntDistribution(2, 8, step=2),
    }
    assert [list(own.values()) for own in extremes(space)] == [
        ["0.0", "0.0001", "[8]", "2"],
        ["1.0", "0.01", "[4,4]", "8"],
        ["1.0", "0.01", "[2]", "8"],
    ]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("[]", "empty list"),
        ("3", "a list of choices, or a range"),
        ("{min: 1, max: 2}", "a list of choices, or a range"),
        ("{low: 1, high: 1}", "empty range"),
        ("{low: a, high: 1}", "low must be a number"),
        ("{low: 0, high: .inf}", "high must be a number"),
        ("{low: 0, high: 1, log: true}", "a low above 0"),
        ("{low: 1, high: 2, log: maybe}", "true or false"),
        ("{low: 1, high: 2, lgo: true}", "Did you mean log?"),
        ("{low: 1, high: 2, step: 5}", "wider than its range"),
    ],
)
def test_bad_spaces(entry, cause):
    with pytest.raises(BadInput, match=cause):
        read_space(parse_yaml(f"key: {entry}", "the space"), (), ())


CURVES = st.lists(st.integers(0, 20).map(float), min_size=9, max_size=9).map(lambda own: dict(enumerate(own, start=1)))


@given(st.lists(CURVES, min_size=4, max_size=8), CURVES)
def test_the_rule_is_optunas_median_pruner(completed, scores):
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(n_warmup_steps=5))
    study.add_trials(optuna.trial.create_trial(value=0, intermediate_values=own) for own in completed)
    trial = study.ask()
    expected = next((stage for stage in scores if trial.report(scores[stage], stage) or trial.should_prune()), None)
    assert pruned_at(scores, cutoffs_from(completed)) == expected


def test_a_trial_that_skipped_an_evaluation_counts_with_the_one_before():
    poor, good = {5: 1.0, 6: 2.0, 7: 3.0}, {5: 10.0, 7: 30.0}
    assert cutoffs_from([poor] * 2 + [good] * 3)[4:8] == [None, 10, 10, 30]


def test_progress_is_written_to_output_that_a_script_captures(monkeypatch):
    monkeypatch.setattr(pool, "SECONDS_BETWEEN_LINES", 0)
    with redirect_stdout(io.StringIO()) as printed:
        pool.Display("runs", total=4, done=1).update([])
    assert printed.getvalue().split()[:3] == ["25%", "1/4", "runs,"]
