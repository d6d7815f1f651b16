"""Tables in Markdown and LaTeX, in which a user's text stays text."""

import html
import re
from collections.abc import Iterable

from lit_ppo.support.errors import printable, shorten

LONGEST_CELL = 2000
# What Markdown could take for formatting, maths or a link. An underscore inside a word is safe.
MARKDOWN_SYNTAX = re.compile(r"[\\`*~$|@]|(?<![^\W_])_|_(?![^\W_])|\](?=\()|(?<=!)\[|:(?=//)|(?<=www)\.")
LATEX_COMMANDS = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
    "`": "textasciigrave",
    "'": "textquotesingle",
}
# pdfLaTeX knows no Greek letters in text, and they are common in labels.
GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi . pi varsigma sigma tau upsilon phi chi psi omega"  # noqa: E501
LATEX_ESCAPES = {
    **{character: f"\\{name}{{}}" for character, name in LATEX_COMMANDS.items()},
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{chr(0x3B1 + index): f"\\ensuremath{{\\{name}}}" for index, name in enumerate(GREEK.split()) if name != "."},
    '"': r"{\ttfamily\char34}",
}
NUMBERS = re.compile(r"[-\d.,\[\] ]*")
LATEX_RULES = "".join(f"\\providecommand{{\\{name}rule}}{{\\hline}}" for name in ("top", "mid", "bottom"))

Table = Iterable[list[str]]  # the header, and then the rows


def markdown_text(text: str) -> str:
    """Escape a text that stands inside a line."""
    return html.escape(MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(shorten(text, LONGEST_CELL))), quote=False)


def latex_text(text: str) -> str:
    text = "".join(LATEX_ESCAPES.get(character, character) for character in printable(shorten(text, LONGEST_CELL)))
    text = re.sub(r"(?<![^ \[])-(?=\d)", r"\\ensuremath{-}", text)
    text = re.sub(r"([-,])(?=\1)", r"\1{}", text)  # two of them would be joined into one sign
    return re.sub(r"^(?= *[\[*])", "{}", text)  # or the end of the row before would take it for an argument


def markdown_table(table: Table) -> str:
    header, *rows = ([markdown_text(cell) for cell in line] for line in _without_empty_columns(table))
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *rows))


def latex_table(table: Table) -> str:
    """Return a `tabular` that needs no package, and uses the rules of booktabs if that is loaded."""
    lines = _without_empty_columns(table)
    first, *others = (" & ".join(map(latex_text, line)) + r" \\" for line in lines)
    columns = zip(*lines[1:], strict=True)
    alignment = "".join("r" if all(map(NUMBERS.fullmatch, column)) else "l" for column in columns)
    begin = rf"\begin{{tabular}}{{{alignment}}}"
    return "\n".join([LATEX_RULES, begin, r"\toprule", first, r"\midrule", *others, r"\bottomrule", r"\end{tabular}"])


def _without_empty_columns(table: Table) -> list[tuple[str, ...]]:
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    return list(zip(*columns, strict=True))
