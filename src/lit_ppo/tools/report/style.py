"""What the report's figures share: their sizes, colours and legends, and saving them."""

import io
import math
import textwrap
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from lit_ppo.support.errors import printable, shorten

COLUMN_WIDTH = 3.25  # inches, of a column in a two-column paper
PAPER_FONT, SCREEN_FONT = 8, 10
# Okabe and Ito's, which are colour-blind safe. The markers tell the curves apart in grey too.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = ["o", "s", "^", "D", "v", "X", "P", "*"]
SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,  # labels are the user's text
    "text.usetex": False,
    "pdf.fonttype": 42,  # many conferences refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "lit_ppo",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "axes.grid": True,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.6,
    "legend.frameon": False,
}
NO_DATE: dict[str, dict[str, None] | None] = {"png": None, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
HANDLE_WIDTH = 5.0  # of a legend's line with its gaps, in font sizes

Style = dict[str, Any]  # the keyword arguments of a line


def render(draw: Callable[[float | None], Figure], kind: str, width: float | None) -> bytes:
    """Return the file of a figure. Without a `width`, a PNG is sized for a screen and the others for a column."""
    width = width or (None if kind == "png" else COLUMN_WIDTH)
    with matplotlib.rc_context(SETTINGS | {"font.size": PAPER_FONT if width else SCREEN_FONT}):
        draw(width).savefig(file := io.BytesIO(), format=kind, dpi=300 if width else 200, metadata=NO_DATE[kind])
    return file.getvalue()


def styles(names: Iterable[str]) -> dict[str, Style]:
    """Give each name a colour and a marker. The first 56 pairs all differ."""
    return {
        name: {
            "color": COLORS[index % len(COLORS)],
            "marker": MARKERS[index % len(MARKERS)],
            "markevery": (0.05 * (index % 4), 0.2),
            "markersize": 0.42 * font_size(),
            "linewidth": 0.15 * font_size(),
        }
        for index, name in enumerate(dict.fromkeys(names))
    }


def font_size() -> float:
    return matplotlib.rcParams["font.size"]


def line_height() -> float:
    """Return the inches that a line of text takes, with the gap to the next."""
    return 1.6 * font_size() / 72


def wrapped(text: str, inches: float) -> str:
    """Break a text into lines that fit the width."""
    text = printable(shorten(text, 200))
    if (whole := _width(text, font_size())) <= inches:
        return text
    for characters in range(math.ceil(len(text) * inches / whole), 1, -1):
        if all(_width(line, font_size()) <= inches for line in textwrap.wrap(text, characters)):
            return textwrap.fill(text, characters)
    return text


def add_legend(figure: Figure, entries: list[tuple[str, Style]]) -> None:
    """Put a legend below the plots, and make the figure taller by as much."""
    width = figure.get_figwidth() - 0.1
    handle = HANDLE_WIDTH * font_size() / 72
    labels = [wrapped(label, width - handle) for label, _ in entries]
    widest = max(_width(line, font_size()) for label in labels for line in label.split("\n"))
    columns = max(1, min(len(labels), int(width // (widest + handle))))
    handles = [Line2D([], [], **style) for _, style in entries]
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


@cache
def _width(line: str, size: float) -> float:
    """Return the width in inches, with a margin for a renderer's rounding."""
    return 1.05 * text_to_path.get_text_width_height_descent(line, FontProperties(size=size), ismath=False)[0] / 72
