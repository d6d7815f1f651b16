"""The manual agrees with the source: its links, the files that it names, its keys, and the code that it quotes."""

import re
import runpy
import tomllib

import pytest
import yaml

from lit_ppo.cli.classes import RunClasses
from lit_ppo.cli.parser import key_types
from lit_ppo.runs.storage.yaml_files import parse_yaml
from tests.helpers import ROOT, fit

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_a_pages_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", (ROOT / page).read_text())
    ):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], target


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == version


def test_the_source_files_that_the_architecture_names_exist():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert len(names) > 20
    assert [name for name in names if not any((root / name).exists() for root in (ROOT, ROOT / "src/lit_ppo"))] == []


def test_the_readme_lists_every_page():
    manual = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page for page in PAGES[1:] if f"({page})" not in manual] == []


def test_the_table_of_keys_is_what_make_docs_writes():
    assert runpy.run_path(ROOT / "docs/keys.py")["tables"]() in (ROOT / "docs/configuration.md").read_text()


def test_every_page_starts_with_something_to_run():
    assert [page for page in PAGES if "```" not in (ROOT / page).read_text().partition("\n## ")[0]] == []


def test_every_key_is_documented_with_its_default(capsys):
    def printed(options=""):
        with pytest.raises(SystemExit):
            fit(f"{options} --print_config")
        return yaml.safe_load(capsys.readouterr().out)

    switches = ("data.replay.", "data.self_play.", "model.ewma.", "model.lagrangian.")
    config, all_on = printed(), printed(" ".join(f"--{key[:-1]} {{}}" for key in switches))
    section = (ROOT / "docs/configuration.md").read_text().split("## Trainer options")[0]
    table = dict(re.findall(r"^\| `([\w.]+)` \| ?`?(.*?)`? \|", section, re.M))
    for key in key_types(RunClasses()):
        if not key.startswith("trainer.") and key != "ckpt_path":
            default = all_on if key.startswith(switches) else config
            for name in key.split("."):
                default = default[name]
            assert parse_yaml(table[key], key) == default


def test_the_results_page_has_a_row_for_every_preset():
    rows = re.findall(r"^\| `(\w+)`", (ROOT / "docs/results.md").read_text(), re.M)
    assert {path.stem for path in (ROOT / "configs").glob("*.yaml")} <= set(rows)


def test_the_readme_gives_the_lengths_of_what_there_is_to_read():
    def lines(*patterns):
        return sum(path.read_text().count("\n") for pattern in patterns for path in (ROOT / "src").glob(pattern))

    text = (ROOT / "README.md").read_text()
    given = re.search(r"(\d+) lines in all.* are ([\d,]+) more, and the whole package is ([\d,]+)", text).groups()
    real = [
        lines("*/iteration.py", "*/module.py", "*/update.py"),
        lines("*/algorithms/*.py", "*/networks/*.py", "*/rollout/*.py"),
        lines("**/*.py"),
    ]
    assert [int(figure.replace(",", "")) for figure in given] == pytest.approx(real, rel=0.1)
