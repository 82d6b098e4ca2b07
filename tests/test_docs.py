"""The examples in the README, the manual and the docstrings run, and the docs match the code."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import transmod as tm
from transmod.support.checks import LIMITS

ROOT = Path(__file__).parent.parent
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if ">>>" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_in_pages(page):
    text = re.sub(r"^```.*", "", page.read_text(), flags=re.M)
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(examples).failed == 0


def test_examples_in_docstrings():
    modules = [importlib.import_module(item.name) for item in pkgutil.walk_packages(tm.__path__, "transmod.")]
    outcomes = [doctest.testmod(module, optionflags=doctest.NORMALIZE_WHITESPACE) for module in modules]
    assert sum(outcome.failed for outcome in outcomes) == 0 < sum(outcome.attempted for outcome in outcomes)


def test_the_stated_limits_are_the_real_ones():
    page = (ROOT / "docs/limits.md").read_text()
    assert all(f"| {name} | {size:,} |" in page for name, size in LIMITS.items())


def test_every_public_name_has_a_docstring():
    public = [getattr(module, name) for module in (tm, tm.families, tm.datasets) for name in module.__all__]
    for results in (tm.MarkovLogitResults, tm.HMMPooledResults):
        public += [item for name, item in inspect.getmembers(results, callable) if not name.startswith("_")]
    assert [item for item in public if not inspect.getdoc(item)] == []
