"""Formula syntax: patsy's, plus lags, offsets and random effects."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from keyword import iskeyword
from typing import Any, TypeAlias

import patsy

from transmod.support.checks import check_limit

Term: TypeAlias = tuple[str, ...]
"""The code of each factor. The intercept has none."""

_TOKEN = re.compile(r"""(?P<text>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|(?P<call>[\w.]+\s*\()|\|\||.""", re.S)


@dataclass(frozen=True)
class RandomTerm:
    """``(terms | group)``."""

    terms: tuple[Term, ...]
    group: str
    independent: bool

    def __str__(self) -> str:
        return f"({_join(self.terms)} {'||' if self.independent else '|'} {quote(self.group)})"


@dataclass(frozen=True)
class Formula:
    """A parsed formula. ``str`` gives text that parses back to it."""

    outcome: str | None
    terms: tuple[Term, ...]
    offsets: tuple[str, ...] = ()
    random: tuple[RandomTerm, ...] = ()

    def __str__(self) -> str:
        parts = [_join(self.terms), *self.offsets, *map(str, self.random)]
        return f"{self.outcome or ''} ~ {' + '.join(parts)}".strip()

    @property
    def factors(self) -> list[str]:
        """The code of every factor on the right-hand side."""
        terms = [*self.terms, self.offsets, *(term for random in self.random for term in random.terms)]
        return list(dict.fromkeys(code for term in terms for code in term))

    def with_first_steps(self, n_steps: int) -> "Formula":
        """Repeat each term that holds ``first(v)`` for the other held-back steps, as ``first(v, k)``."""
        terms = [
            tuple(_rewrite_calls(code, "first", step) if step > 1 else code for code in term)
            for term in self.terms
            for step in range(1, max(n_steps, 1) + 1)
        ]
        return replace(self, terms=tuple(dict.fromkeys(terms)))


def _join(terms: tuple[Term, ...]) -> str:
    named = [":".join(term) for term in terms if term]
    return " + ".join(named or ["1"]) if () in terms else " + ".join(["0", *named])


def parse(text: str) -> Formula:
    """Parse a formula, with or without a left-hand side."""
    if not isinstance(text, str):
        raise ValueError(f"A formula must be a string such as 'y ~ x', not {text!r}.")
    return _parse(" ".join(text.splitlines()))


@lru_cache(maxsize=256)
def _parse(text: str) -> Formula:
    try:
        rest, random = _split_random(_expand_calls(text))
        description = patsy.ModelDesc.from_formula(rest)
        terms = [tuple(factor.code for factor in term.factors) for term in description.rhs_termlist]
        left = [factor.code for term in description.lhs_termlist for factor in term.factors]
        for code in [*left, *(code for term in terms for code in term)]:
            ast.parse(code, mode="eval")
    except (patsy.PatsyError, SyntaxError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error.message
        raise ValueError(
            f"Cannot read the formula {text!r}: {reason}. Write a name with spaces or signs as Q('my name')."
        ) from None
    offsets = [term for term in terms if any(code.startswith("offset(") for code in term)]
    if any(len(term) > 1 for term in offsets):
        raise ValueError(f"offset(...) cannot be part of an interaction, as it is in {text!r}.")
    fixed = tuple(term for term in terms if term not in offsets)
    return Formula(" + ".join(left) or None, fixed, tuple(term[0] for term in offsets), tuple(random))


def _closing(text: str, start: int) -> int:
    """The end of the bracket that has opened just before ``start``."""
    depth = 1
    for token in _TOKEN.finditer(text, start):
        depth += (token.lastgroup != "text" and token[0].endswith("(")) - (token[0] == ")")
        if depth == 0:
            return token.end()
    raise SyntaxError("a bracket is never closed")


def _pieces(text: str) -> Iterator[tuple[str, bool]]:
    """Split into whole function calls (True) and the formula's own tokens (False)."""
    position = 0
    while token := _TOKEN.match(text, position):
        position = _closing(text, token.end()) if token.lastgroup == "call" else token.end()
        yield text[token.start() : position], token.lastgroup == "call"


def _expand_calls(text: str) -> str:
    """Spell out ``lags`` and the default of ``lag``, so that patsy sees equal factors as equal."""
    pieces = []
    for piece, is_call in _pieces(text):
        if is_call and re.match(r"lags\s*\(", piece):
            call = ast.parse(piece, mode="eval").body
            assert isinstance(call, ast.Call)
            depth = steps_argument(call)
            check_limit("lags in lags()", depth, "For a deep additive chain, add single lag(y, k) terms.")
            inner = ast.get_source_segment(piece, call.args[0])
            piece = "(" + " * ".join(f"lag({inner}, {k})" for k in range(1, depth + 1)) + ")"
        elif is_call:
            piece = _rewrite_calls(piece, "lag", 1)
        pieces.append(piece)
    return "".join(pieces)


def steps_argument(call: ast.Call, default: int = 1) -> int:
    """The k of ``lag(v, k)``, ``lags(v, k)`` or ``first(v, k)``."""
    given = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    steps: Any = default
    if given:
        steps = given[0].value if isinstance(given[0], ast.Constant) else None
    if not call.args or len(given) > 1 or type(steps) is not int or steps < 1:
        raise ValueError(f"{ast.unparse(call)} needs a variable and a whole number of steps, from 1 up.")
    check_limit("steps of lag", steps, f"Shorten {ast.unparse(call)}.")
    return steps


def _rewrite_calls(code: str, function: str, default: int) -> str:
    """Give every call of ``function`` an explicit number of steps, leaving the other text as typed."""
    if function not in code:
        return code
    calls = [
        node
        for node in ast.walk(ast.parse(code, mode="eval"))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == function
    ]
    source = code.encode()  # ast counts columns in bytes.
    for call in sorted(calls, key=lambda node: -(node.end_col_offset or 0)):
        ending = f", {steps_argument(call, default)})".encode()
        end = call.end_col_offset or 0
        comma = source.find(b",", call.args[0].end_col_offset, end)
        source = source[: end - 1 if comma < 0 else comma] + ending + source[end:]
    return source.decode()


def _split_random(text: str) -> tuple[str, list[RandomTerm]]:
    """Take out ``(terms | group)``, which patsy would read as a bitwise or."""
    pieces: list[str] = []
    opened: list[int] = []
    random = []
    for piece, _ in _pieces(text):
        pieces.append(piece)
        if piece == "(":
            opened.append(len(pieces) - 1)
        elif piece == ")" and opened:
            start = opened.pop()
            inside = pieces[start + 1 : -1]
            bar = next((index for index, item in enumerate(inside) if item in ("|", "||")), None)
            if bar is not None:
                terms = _parse("".join(inside[:bar])).terms
                random.append(RandomTerm(terms, _group_name("".join(inside[bar + 1 :])), inside[bar] == "||"))
                before = "".join(pieces[:start]).rstrip()
                if opened or before[-1:] not in ("", "~", "+"):
                    raise SyntaxError("a random effect must be added on its own, as in y ~ x + (1 | id)")
                # "+ 1" would bring back an intercept that the formula has removed.
                pieces = [before[:-1]] if before.endswith("+") else [before, "1"]
    if "|" in pieces or "||" in pieces:
        raise SyntaxError("a random effect needs brackets, as in (1 | id)")
    return "".join(pieces), random


def _group_name(code: str) -> str:
    name = column_name(code.strip()) if re.fullmatch(r"\s*(\w+|Q\(.*\))\s*", code) else None
    if name is None:
        raise ValueError(
            f"Random effects take one grouping column, not {code.strip()!r}. Crossed and multilevel "
            "effects are not supported."
        )
    return name


def column_name(code: str | ast.expr) -> str | None:
    """The name in ``name`` or ``Q("name")``; None for any other expression."""
    node = ast.parse(code, mode="eval").body if isinstance(code, str) else code
    match node:
        case ast.Name(id=name) | ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
            return name
    return None


def quote(name: str) -> str:
    """A column's name as formula code."""
    plain = name.isidentifier() and name.isascii() and not iskeyword(name)
    return name if plain else f"Q({name!r})"
