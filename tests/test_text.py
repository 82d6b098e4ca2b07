"""Labels stay text in every output."""

import csv
import io

import pytest

from tests.panels import THREE, markov, panel

LABELS = {0: "<b>a&b</b>", 1: r'$x_1$, "\bad{}"', 2: "=1+1 %#"}


@pytest.fixture(scope="module")
def result():
    data = panel(THREE).assign(y=lambda d: d["y"].map(LABELS)).rename(columns={"z": "<i>z</i>"})
    return markov("y ~ lag(y) + Q('<i>z</i>')", data).fit()


def test_html(result):
    for html in (
        result.summary()._repr_html_(),
        result.summary2().as_html(),
        result.summary().tables[1].as_html(),
        result.transition_probs()._repr_html_(),
    ):
        assert "&lt;b&gt;a&amp;b" in html
        assert "<b>" not in html
        assert "<i>" not in html


def test_latex(result):
    latex = result.summary().as_latex()
    assert r"\$x\_1\$" in latex
    assert r"a\&b" in latex
    assert r"\%\#" in latex
    assert r"\bad" not in latex


def test_csv(result):
    cells = {cell for row in csv.reader(io.StringIO(result.summary().as_csv())) for cell in row}
    assert {LABELS[0], LABELS[1], "'" + LABELS[2]} <= cells
    assert not any(cell.startswith("=") for cell in cells)


def test_plots(result):
    for plot in (
        result.plot_diagram,
        result.plot_transition_matrix,
        result.plot_transition_probs,
        result.plot_sequences,
    ):
        plot().savefig(io.BytesIO())  # Read as mathematics, the label would not parse.
    assert result.plot_diagram().axes[0].texts[1].get_text().startswith(r"\$x_1\$")


def test_long_names_stay_whole_and_aligned(result):
    lines = [line for line in str(result.summary()).splitlines() if line.startswith("to[")]
    assert [line.startswith(name) for line, name in zip(lines, result.params.index, strict=True)] == [
        True
    ] * 8
    assert len(set(map(len, lines))) == 1
