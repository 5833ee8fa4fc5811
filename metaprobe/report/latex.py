"""Tables as LaTeX, in which no cell's text is read as a command."""

import re
from collections.abc import Sequence

from metaprobe.report.record import Table
from metaprobe.report.text import captioned, cell_text, column_kinds, visible

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"[": "{[}", "*": "{*}"}  # at the start of a row, these would be read as part of the \\ before it
    | {"−": "$-$", "≤": r"$\leq$", "≥": r"$\geq$", "√": r"$\surd$", "≈": r"$\approx$"}
)
_COLUMNS = {"number": "r", "short": "l", "long": r">{\raggedright\arraybackslash}p{5.2cm}"}
_ROWS, _TALL_ROWS = 45, 16  # in one float, of one line each or of several
_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage{array,booktabs,graphicx}
\usepackage[margin=2cm]{geometry}
\begin{document}
"""


def escaped(text: object) -> str:
    """`text` for LaTeX to print as it stands. A hyphen before a number becomes a minus sign."""
    text = visible(text).translate(_ESCAPES)
    return re.sub(r"-(?=-)", "-{}", re.sub(r"(?<![^\s(}])-(?=\d)", "$-$", text))


def table(shown: Table) -> str:
    """A float with a caption, or several if it would not fit a page. It needs array, booktabs and graphicx."""
    kinds = column_kinds(shown)
    tall = "long" in kinds or any("\n" in cell_text(cell) for row in shown.rows for cell in row)
    size = _TALL_ROWS if tall else _ROWS
    starts = range(0, max(len(shown.rows), 1), size)
    captions = [f"{shown.title}, continued." if start else captioned(shown.title, shown.caption) for start in starts]
    return "".join(
        _float(caption, kinds, [shown.columns, *shown.rows[start : start + size]], spaced=tall)
        for start, caption in zip(starts, captions, strict=True)
    )


def _float(caption: str, kinds: Sequence[str], rows: Sequence[Sequence[object]], spaced: bool) -> str:
    """The first row is the header. The table is shrunk if it is wider than the text."""
    header, *body = (
        " & ".join(_cell(cell_text(cell), kind) for cell, kind in zip(row, kinds, strict=True)) + r" \\" for row in rows
    )
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\small",
        rf"\caption{{{escaped(' '.join(caption.split()))}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join(_COLUMNS[kind] for kind in kinds)}}}",
        *(r"\toprule", header, r"\midrule", ("\n\\addlinespace\n" if spaced else "\n").join(body), r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(filter(None, lines)) + "\n"


def _cell(text: str, kind: str) -> str:
    lines = [escaped(line) for line in text.splitlines() if line.strip()]
    if kind == "long" or len(lines) < 2:
        return r"\newline ".join(lines)
    return r"\begin{tabular}[t]{@{}l@{}}" + r" \\ ".join(lines) + r"\end{tabular}"


def document(names: Sequence[str]) -> str:
    """A document that prints the tables in the files with these `names`, each on a page."""
    return _PREAMBLE + "".join(f"\\input{{{name}}}\n\\clearpage\n" for name in names) + "\\end{document}\n"
