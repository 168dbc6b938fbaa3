"""Arithmetic expressions over named arrays. They are interpreted from their syntax tree, and never executed as Python.

NaN is a missing value, as null is in SQL. A comparison gives 1 or 0.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator

type Resolver = Callable[[str], Any]
"""Returns the values of a name: an array, or a number that applies to every row."""
type _Evaluator = Callable[[Resolver], Any]

DECIMALS = 6
"""Operands of a comparison are rounded to this, as ingested values are, so that 1.2 - 0.9 >= 0.3."""
_MAX_CHARACTERS, _MAX_NODES = 1000, 300


def _coalesce_values(*values: Any) -> Any:
    return reduce(lambda first, second: np.where(np.isnan(first), second, first), values)


def _round_half_up(values: Any, decimals: Any = 0.0) -> Any:
    scale = np.power(10.0, decimals)
    return np.floor(np.round(values * scale, DECIMALS) + 0.5) / scale


def _compare_values(compare: np.ufunc, left: Any, right: Any) -> Any:
    is_true = compare(np.round(left, DECIMALS), np.round(right, DECIMALS))
    return np.where(np.isnan(left) | np.isnan(right), np.nan, is_true)


def _to_truth(values: Any) -> Any:
    return np.abs(np.sign(values))


def _apply_and(*values: Any) -> Any:
    truths = list(map(_to_truth, values))
    return np.where(reduce(np.fmin, truths) == 0, 0.0, reduce(np.minimum, truths))


def _apply_or(*values: Any) -> Any:
    return 1 - _apply_and(*(1 - _to_truth(value) for value in values))


_FUNCTIONS: dict[str, tuple[Callable[..., Any], range]] = {
    "abs": (np.abs, range(1, 2)),
    "sqrt": (np.sqrt, range(1, 2)),
    "log": (np.log, range(1, 2)),
    "exp": (np.exp, range(1, 2)),
    "round": (_round_half_up, range(1, 3)),
    "missing": (lambda values: np.isnan(values) * 1.0, range(1, 2)),
    "min": (lambda *values: reduce(np.fmin, values), range(2, _MAX_NODES)),
    "max": (lambda *values: reduce(np.fmax, values), range(2, _MAX_NODES)),
    "coalesce": (_coalesce_values, range(2, _MAX_NODES)),
}
"""Each function, and its valid argument counts."""
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: lambda base, exponent: np.where(np.isnan(base) | np.isnan(exponent), np.nan, np.power(base, exponent)),
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Not: lambda values: 1 - _to_truth(values),
    ast.And: _apply_and,
    ast.Or: _apply_or,
}
_COMPARISONS: dict[type, np.ufunc] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}


@dataclass(frozen=True)
class ParsedExpression:
    names: tuple[str, ...]
    """The names that it reads, in order of first use."""
    _evaluator: _Evaluator

    def evaluate(self, resolve: Resolver, row_count: int) -> np.ndarray:
        """Return `row_count` values, which may be read-only. A division by zero gives an infinity or NaN."""
        with np.errstate(all="ignore"):
            return np.broadcast_to(np.asarray(self._evaluator(resolve), np.float64), row_count)


@lru_cache(maxsize=1024)
def parse_expression(text: str) -> ParsedExpression:
    """Raises ValueError unless `text` has only numbers, None, names, operators, `if` and the listed functions."""
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"the expression has {len(text):,} characters; the limit is {_MAX_CHARACTERS:,}")
    try:
        tree = ast.parse(" ".join(text.split()), mode="eval").body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        raise ValueError("not a valid expression; expected one such as `100 * fio2 / po2`") from None
    if sum(isinstance(node, ast.expr) for node in ast.walk(tree)) > _MAX_NODES:
        raise ValueError(f"the expression has over {_MAX_NODES} terms, the limit")
    names: dict[str, None] = {}
    evaluator = _compile_node(tree, names)
    return ParsedExpression(tuple(names), evaluator)


def _compile_node(node: ast.expr, names: dict[str, None]) -> _Evaluator:
    """Return the evaluator of `node`, and add the names that it reads to `names`."""
    function: Callable[..., Any]
    match node:
        case ast.Constant(value=None):
            return lambda resolve: np.nan
        case ast.Constant(value=int() | float() as number) if abs(number) < 1e300:
            return lambda resolve: float(number)
        case ast.Name(id=name):
            names[name] = None
            return lambda resolve: resolve(name)
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
            function, operands = _OPERATORS[type(operator)], [left, right]
        case ast.UnaryOp(op=unary, operand=operand) if type(unary) in _OPERATORS:
            function, operands = _OPERATORS[type(unary)], [operand]
        case ast.BoolOp(op=logical, values=values):
            function, operands = _OPERATORS[type(logical)], values
        case ast.Compare(left=left, ops=operators, comparators=others) if _COMPARISONS.keys() >= {
            *map(type, operators)
        }:
            function, operands = _chain_comparisons([_COMPARISONS[type(item)] for item in operators]), [left, *others]
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            function, operands = _select_branch, [body, test, otherwise]
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            (function, counts), operands = _FUNCTIONS[name], arguments
            if len(arguments) not in counts:
                raise ValueError(f"{name}() cannot take {len(arguments)} arguments")
        case _:
            raise ValueError(
                f"{ast.unparse(node)[:60]!r} is not allowed in an expression; use numbers, variables, + - * / **, "
                f"comparisons, and, or, not, `a if condition else b`, and the functions {', '.join(_FUNCTIONS)}"
            )
    evaluators = [_compile_node(operand, names) for operand in operands]
    return lambda resolve: function(*[evaluate(resolve) for evaluate in evaluators])


def _chain_comparisons(comparisons: list[np.ufunc]) -> Callable[..., Any]:
    def compare_operands(*values: Any) -> Any:
        results = list(map(_compare_values, comparisons, values[:-1], values[1:], strict=True))
        return results[0] if len(results) == 1 else _apply_and(*results)

    return compare_operands


def _select_branch(if_true: Any, condition: Any, otherwise: Any) -> Any:
    """A missing `condition` selects `otherwise`, as in SQL."""
    return np.where(np.abs(condition) > 0, if_true, otherwise)


def _validate_expression(text: str) -> str:
    parse_expression(text)
    return text


Expression = Annotated[str, AfterValidator(_validate_expression)]
