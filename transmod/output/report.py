"""Tables of text, rendered so that the users' labels stay text in every format."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
from statsmodels.iolib import summary, summary2
from statsmodels.iolib.table import SimpleTable

_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},
        **{
            sign: f"\\text{name}{{}}"
            for sign, name in zip(
                "\\~^<>|", ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar"), strict=True
            )
        },
    }
)


def _as_html(text: str) -> str:
    """A notebook would read text between two dollar signs as mathematics."""
    return html.escape(text).replace("$", "<span>$</span>")


@dataclass
class Section:
    """A titled table whose first row is its header, unless it is ``facts``: pairs of a label and a value."""

    title: str
    rows: list[list[str]]
    facts: bool = False

    def aligned(self) -> list[str]:
        rows = [[" ".join(cell.splitlines()) for cell in row] for row in self.rows]
        widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
        return [
            "  ".join(
                cell.ljust(width) if self.facts or column == 0 else cell.rjust(max(width, 8))
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        ]


class Report:
    """Sections and notes, with the methods of statsmodels' summaries."""

    def __init__(self, sections: list[Section], notes: list[str]) -> None:
        self.sections, self.notes = sections, notes

    @property
    def extra_txt(self) -> list[str]:
        """The notes."""
        return self.notes

    @extra_txt.setter
    def extra_txt(self, text: str | Iterable[str] | None) -> None:
        self.notes = [text] if isinstance(text, str) else list(text or [])

    def _refuse_layout(self, *args: Any, **kwargs: Any) -> None:
        """Not supported: the summary has all of the fit's tables already."""
        raise ValueError(
            "transmod's summary has all of the fit's tables. Add text, or with summary2() a table."
        )

    def as_text(self) -> str:
        """Plain text."""
        blocks = [section.aligned() for section in self.sections]
        width = max(
            78,
            *(
                len(line)
                for section, block in zip(self.sections, blocks, strict=True)
                if not section.facts
                for line in block
            ),
        )
        lines = []
        for section, block in zip(self.sections, blocks, strict=True):
            ruled = block if section.facts else [block[0], "-" * width, *block[1:]]
            lines += [section.title, "=" * width, *ruled, ""]
        lines += [
            textwrap.fill(note, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
            for note in self.notes
        ]
        return "\n".join(lines).rstrip()

    def as_html(self) -> str:
        """HTML tables."""
        parts = []
        for section in self.sections:
            parts.append(f'<table class="simpletable">\n<caption>{html.escape(section.title)}</caption>')
            for number, row in enumerate(section.rows):
                tags = [
                    "th" if column == 0 or (number == 0 and not section.facts) else "td"
                    for column in range(len(row))
                ]
                sides = ["left" if column == 0 or section.facts else "right" for column in range(len(row))]
                cells = (
                    f'<{tag} style="text-align: {side}">{_as_html(cell)}</{tag}>'
                    for tag, side, cell in zip(tags, sides, row, strict=True)
                )
                parts.append(f"<tr>{''.join(cells)}</tr>")
            parts.append("</table>")
        return "\n".join([*parts, *(f"<p>{_as_html(note)}</p>" for note in self.notes)])

    def as_latex(self) -> str:
        """LaTeX tables, which need the booktabs package."""
        parts = []
        for section in self.sections:
            body = [
                " & ".join(" ".join(cell.split()).translate(_LATEX) for cell in row) + r" \\"
                for row in section.rows
            ]
            body[1:1] = [] if section.facts else [r"\midrule"]
            columns = "l" + ("l" if section.facts else "r") * (len(section.rows[0]) - 1)
            parts += [
                r"\begin{center}",
                rf"\textbf{{{section.title.translate(_LATEX)}}}\\[2pt]",
                rf"\begin{{tabular}}{{{columns}}}",
                r"\toprule",
                *body,
                r"\bottomrule",
                r"\end{tabular}",
                r"\end{center}",
            ]
        return "\n".join([*parts, *(note.translate(_LATEX) + "\n" for note in self.notes)])

    def as_csv(self) -> str:
        """Comma-separated tables. Text that a spreadsheet would run as a formula gets a leading
        apostrophe."""
        rows = [row for section in self.sections for row in ([section.title], *section.rows, [])] + [
            [note] for note in self.notes
        ]
        output = io.StringIO()
        csv.writer(output, lineterminator="\n").writerows(
            [re.sub(r"^(?=\s*([=@]|[-+](?!([\d.]+(e[-+]?\d+)?|inf)$)))", "'", cell) for cell in row]
            for row in rows
        )
        return output.getvalue()

    def __str__(self) -> str:
        return self.as_text()

    __repr__ = __str__
    _repr_html_ = as_html
    _repr_latex_ = as_latex


class Summary(Report, summary.Summary):  # type: ignore[misc]
    """A summary whose ``tables`` are statsmodels' ``SimpleTable``."""

    @property
    def tables(self) -> list[SimpleTable]:
        return [_EscapedTable(section) for section in self.sections]

    def add_extra_txt(self, etext: str | Iterable[str]) -> None:
        """Add lines to the notes."""
        self.notes += [etext] if isinstance(etext, str) else map(str, etext)

    add_table_2cols = add_table_params = Report._refuse_layout


class Summary2(Report, summary2.Summary):  # type: ignore[misc]
    """A summary whose ``tables`` are DataFrames."""

    tables: list[object]

    @property
    def title(self) -> str:
        return self.sections[0].title

    @title.setter
    def title(self, title: str) -> None:
        self.sections[0].title = str(title)

    @property
    def settings(self) -> list[dict[str, Any]]:
        """Which tables have a header."""
        return [{"header": not section.facts} for section in self.sections]

    def add_title(self, title: str | None = None, fit: Any = None) -> None:
        """Replace the title."""
        self.title = self.title if title is None else title

    def add_text(self, string: str) -> None:
        """Add a note."""
        self.notes.append(str(string))

    def add_df(
        self, df: pd.DataFrame, index: bool = True, header: bool = True, float_format: str = "%.4f"
    ) -> None:
        """Add a table."""
        rows = [
            [
                *([str(label)] if index else []),
                *(float_format % x if isinstance(x, float) else str(x) for x in row),
            ]
            for label, *row in df.itertuples()
        ]
        names = [*([""] if index else []), *map(str, df.columns)]
        self.sections.append(Section("", [names, *rows] if header else rows, facts=not header))
        self.tables.append(df)

    def add_array(self, array: Any, float_format: str = "%.4f") -> None:
        """Add a table without labels."""
        self.add_df(pd.DataFrame(array), False, False, float_format)

    def add_dict(self, d: Mapping[Any, Any], float_format: str = "%.4f") -> None:
        """Add a table of labels and values."""
        self.add_array(pd.DataFrame(list(d.items()), dtype=object), float_format)

    add_base = Report._refuse_layout


class _EscapedTable(SimpleTable):  # type: ignore[misc]
    def __init__(self, section: Section) -> None:
        super().__init__(
            section.rows if section.facts else section.rows[1:],
            None if section.facts else section.rows[0],
            title=section.title,
        )
        report = Report([section], [])
        self.as_html = self._repr_html_ = report.as_html
        self.as_latex_tabular = self._repr_latex_ = report.as_latex
        self.as_csv = report.as_csv
