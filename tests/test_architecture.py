"""The layers, and the public face that they leave."""

import ast
import doctest
import graphlib
import inspect
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from numpydoc.validate import validate

import transmod as tm
from transmod.inference.resampling import Bootstrap
from transmod.inference.tables import LRTest

ROOT = Path(tm.__file__).parent
MANUAL = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
LAYERS = re.findall(r"^\| `(\w+)/` \|", MANUAL.split("## Glossary")[0], re.MULTILINE)
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path.read_text()
    for path in ROOT.rglob("*.py")
    if path.parent != ROOT
}
CLASSES = [tm.MarkovLogit, tm.HMMPooled, tm.MarkovLogitResults, tm.HMMPooledResults]


def imports(module):
    """Those in functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.Import):
            assert not any(item.name.startswith("transmod") for item in node.names), module
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "transmod":
            for item in node.names:
                whole = f"{node.module}.{item.name}".removeprefix("transmod.")
                yield whole if whole in SOURCES else node.module.removeprefix("transmod.")


def layer(module):
    return module.split(".")[0]


def test_a_folder_imports_only_from_those_above_it_in_the_manual():
    assert sorted(LAYERS) == sorted(set(map(layer, SOURCES)))
    upward = [
        (module, other)
        for module in SOURCES
        for other in imports(module)
        if LAYERS.index(layer(other)) > LAYERS.index(layer(module))
    ]
    assert upward == []


def test_no_files_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in SOURCES}).static_order()
    assert set(order) == set(SOURCES)


def test_only_the_public_classes_know_a_kind_of_model():
    kinds = {"observed", "hidden"}
    for module in SOURCES:
        if layer(module) != "models":
            assert not kinds & set(map(layer, imports(module))) - {layer(module)}, module
            assert "statsmodels.base.model" not in SOURCES[module], module


def test_nothing_outside_the_families_names_one():
    names = {family.__name__ for family in tm.families.BY_NAME.values()}
    for module in (module for module in SOURCES if layer(module) != "families"):
        for node in ast.walk(ast.parse(SOURCES[module])):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("transmod.families"):
                assert not names & {item.name for item in node.names}, module
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "families":
                assert node.attr not in names, module


def test_the_manual_lists_every_step_that_a_kind_of_model_can_register():
    steps = {name for text in SOURCES.values() for name in re.findall(r"@singledispatch\ndef (\w+)", text)}
    assert len(steps) > 10
    assert {name for name in steps if f"`{name}`" not in MANUAL} == set()


def public_names(item):
    return [name for name in dir(item) if not name.startswith("_")]


def test_tab_completion_shows_only_what_users_need():
    wheeze, keys = tm.datasets.load_wheeze(), {"groups": "id", "time": "age"}
    observed = tm.MarkovLogit.from_formula("wheeze ~ lag(wheeze)", wheeze, **keys)
    hidden = tm.HMMPooled.from_formula("wheeze ~ 1", wheeze, **keys, family="bernoulli")
    assert max(len(public_names(observed)), len(public_names(hidden))) <= 45
    results = observed.fit()
    assert results.model is observed
    for name in set(public_names(results)) - {"model", "scale", "k_constant", "method"}:
        assert getattr(tm.MarkovLogitResults, name).__doc__, name


def callables():
    owners = {f"transmod.{item.__name__}": item for item in CLASSES}
    owners |= {f"{item.__module__}.{item.__name__}": item for item in (Bootstrap, LRTest)}
    for path, owner in owners.items():
        for name in public_names(owner):
            item = getattr(owner, name)
            if inspect.isroutine(item) and getattr(item, "__module__", "").startswith("transmod"):
                yield f"{path}.{name}", item
    yield from (
        (f"transmod.{name}", getattr(tm, name))
        for name in ("compare", "load", "steps_and_angles", "wide_to_long")
    )
    yield from ((f"transmod.datasets.{name}", getattr(tm.datasets, name)) for name in tm.datasets.__all__)
    yield from ((f"transmod.{item.__name__}", item) for item in CLASSES[:2])


CALLABLES = dict(callables())


@pytest.mark.parametrize("path", CALLABLES)
def test_help_describes_every_argument_and_the_result(path):
    item = CALLABLES[path]
    kinds = {parameter.kind for parameter in inspect.signature(item).parameters.values()}
    assert inspect.Parameter.VAR_KEYWORD not in kinds
    # A missing docstring or section, sections out of order, and arguments that are wrong or not described.
    wanted = {"GL06", "GL07", "GL08", "SS01", "PR01", "PR02", "PR03", "PR04", "PR07", "PR10", "RT01", "RT03"}
    assert [error for error in validate(path)["errors"] if error[0] in wanted] == []


def test_the_examples_in_the_public_methods_run():
    runner = doctest.DocTestRunner()
    for path, item in CALLABLES.items():
        runner.run(doctest.DocTestParser().get_doctest(item.__doc__, {}, path, None, 0))
    assert runner.failures == 0
    assert runner.tries > 30


@pytest.mark.parametrize("kind", CLASSES[:2])
def test_every_constructor_shows_the_defaults_that_apply(kind):
    defaults = kind._kind.defaults
    for constructor in (kind, kind.from_formula):
        parameters = inspect.signature(constructor).parameters
        assert {name: parameters[name].default for name in defaults} == defaults


def test_a_warning_points_at_the_callers_line():
    model = tm.MarkovLogit.from_counts([[5, 3], [2, 6]])
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.fix({"Intercept": 0})
    assert [item.filename for item in caught] == [__file__]


def test_a_type_checker_catches_a_misspelt_method(tmp_path):
    pytest.importorskip("mypy")
    script = tmp_path / "script.py"
    script.write_text(
        "import transmod as tm\n"
        "results = tm.HMMPooled.from_formula('x ~ 1', {}).fit()\n"
        "results.decode(), results.stationary(alpha=0.1)\n"
        "results.stationry()\n"
        "results.stationary(alfa=0.1)\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(script)]
    output = subprocess.run(command, cwd=ROOT.parent, capture_output=True, text=True).stdout
    assert re.findall(r"script.py:(\d): error", output) == ["4", "5"]
    assert '"HMMPooledResults" has no attribute "stationry"' in output
