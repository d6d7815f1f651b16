"""Putting the report's files together."""

from dataclasses import dataclass
from functools import partial

from lit_ppo.runs.storage.files import csv_bytes
from lit_ppo.tools.report import table
from lit_ppo.tools.report.comparison import Comparison
from lit_ppo.tools.report.curves import as_rows, curves_of
from lit_ppo.tools.report.figures import draw_comparison, draw_curves
from lit_ppo.tools.report.groups import Group
from lit_ppo.tools.report.markup import latex_table, markdown_table
from lit_ppo.tools.report.style import render


@dataclass
class Report:
    groups: list[Group]
    metrics: list[str]
    comparison: Comparison | None

    def headline(self) -> str:
        """Return what the command prints."""
        parts = [markdown_table(table.summary(self.groups, self.metrics))]
        parts += [markdown_table(table.by_method(self.comparison))] if self.comparison else []
        return "\n\n".join(filter(None, [*parts, table.too_few_seeds(self.groups)]))

    def tables(self, formats: list[str]) -> dict[str, bytes]:
        groups, metrics, comparison = self.groups, self.metrics, self.comparison
        shown = min(formats, key=["png", "svg", "pdf"].index)
        link = "" if shown == "pdf" else "!"  # Markdown cannot show a PDF in place
        parts = ["# Report", markdown_table(table.summary(groups, metrics)), table.too_few_seeds(groups), table.METHOD]
        parts.append(f"{link}[Learning curves](curves.{shown})")
        files = {"report.tex": latex_table(table.summary(groups, metrics, with_settings=False))}
        if comparison:
            parts += [
                "## Comparison",
                markdown_table(table.by_method(comparison)),
                *table.comparison_method(comparison),
            ]
            parts.append(f"{link}[The comparison](comparison.{shown})")
            files["comparison.tex"] = latex_table(table.by_method(comparison))
        elif len({group.task for group in groups}) > 1:
            parts.append(table.NOT_COMPARED)
        parts += ["## Runs", markdown_table(table.by_run(groups, metrics))]
        files = {"report.md": "\n\n".join(filter(None, parts))} | files
        return {name: f"{text}\n".encode() for name, text in files.items()}

    def figures(self, formats: list[str], x: str, width: float | None) -> dict[str, bytes]:
        """Return the figures, and the numbers that they show."""
        curves = curves_of(self.groups, self.metrics, x)
        drawings = {"curves": partial(draw_curves, curves, self.metrics, x)}
        files = {"curves.csv": csv_bytes(as_rows(curves, x))}
        if self.comparison:
            drawings["comparison"] = partial(draw_comparison, self.comparison, [group.name for group in self.groups])
            files["profiles.csv"] = csv_bytes(table.profile_rows(self.comparison))
        return files | {
            f"{name}.{kind}": render(draw, kind, width) for name, draw in drawings.items() for kind in formats
        }
