"""Special functions that are no primitive of ours, from their series. Each is as precise as its dtype."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from ipusim.dtypes import DOUBLE
from ipusim.ir import Value
from ipusim.kernels.trace import erf
from ipusim.torch_io.registry import TorchBuilder, aten, translates
from ipusim.torch_io.rules.operands import with_slope

_ROOT_PI = math.sqrt(math.pi)
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}
_FAR = 8  # from where the asymptotic series of the gamma functions serve
_FRACTIONS = 20  # terms of erfc's continued fraction


def _function(
    value: Callable[[Any], Any], slope: Callable[[Any, Any], Any], b: TorchBuilder, x: Value
) -> Value:
    """The slope is a function of x and the result. That of a series would be NaN where it does not serve."""
    x = b.widened(x)
    y = b.map(value, x)
    return with_slope(b, y, lambda d, x, y: d * slope(x, y), x, y)


def _is_tail(x: Any) -> Any:
    """Where 1 - erf(x) has lost more digits than the continued fraction lacks."""
    return x > (2.5 if x.dtype == DOUBLE else 1.5)


def _continued_fraction(x: Any) -> Any:
    """Laplace's, for exp(x^2) erfc(x)."""
    return 1 / (_ROOT_PI * reduce(lambda rest, k: x + k / 2 / rest, range(_FRACTIONS, 0, -1), x))


def _erfc(x: Any) -> Any:
    return np.where(_is_tail(x), np.exp(-x * x) * _continued_fraction(x), 1 - erf(x))


def _erfcx(x: Any) -> Any:
    return np.where(_is_tail(x), _continued_fraction(x), np.exp(x * x) * (1 - erf(x)))


def _erfinv(z: Any, rest: Any) -> Any:
    """Newton's method from Winitzki's estimate. `rest` is 1 - |z|, which the caller may know better."""
    logarithm = np.log(rest * (2 - rest)) / 0.147
    middle = 2 / (math.pi * 0.147) + logarithm * (0.147 / 2)
    x = np.sqrt(abs(np.sqrt(middle * middle - logarithm) - middle))
    for _ in range(3 if z.dtype == DOUBLE else 2):
        scaled = _erfcx(x)
        near, far = (abs(z) - erf(x)) * np.exp(x * x), (np.log(scaled / rest) - x * x) * scaled
        x = x + _ROOT_PI / 2 * np.where(rest > 0.5, near, far)
    return np.sign(z) * np.where(rest == 0, math.inf, x)


def _ndtri(p: Any) -> Any:
    return math.sqrt(2) * _erfinv(2 * p - 1, 2 * np.minimum(p, 1 - p))


def _log_ndtr(x: Any) -> Any:
    t = abs(x) / math.sqrt(2)
    return np.where(x < 0, np.log(_erfcx(t) / 2) - t * t, np.log1p(-_erfc(t) / 2))


def _lgamma(x: Any) -> Any:
    """Stirling's series, after reflecting what is negative and stepping up from what is small."""
    start = np.where(x < 0, 1 - x, x)
    z = np.where(start < _FAR, start + _FAR, start)
    steps = np.where(start < _FAR, math.prod(start + k for k in range(_FAR)), 1)
    series = sum(number / (k * (k - 1)) * z ** (1 - k) for k, number in _BERNOULLI.items())
    y = (z - 0.5) * np.log(z) - z + math.log(2 * math.pi) / 2 + series - np.log(steps)
    reflected = np.log(math.pi / abs(np.sin(math.pi * (x - np.rint(x))))) - y
    return np.where(np.isinf(x), math.inf, np.where(x < 0, reflected, y))


def _polygamma(n: int, x: Any) -> Any:
    """The series of `_lgamma`, differentiated n + 1 times."""
    start = np.where(x < 0, 1 - x, x)
    z = start + _FAR
    steps = sum((start + k) ** (-n - 1) for k in range(_FAR)) + z ** (-n - 1) / 2
    series = sum(
        B * math.factorial(k + n - 1) / math.factorial(k) * z ** (-k - n) for k, B in _BERNOULLI.items()
    )
    y = (math.factorial(n - 1) * z**-n if n else -np.log(z)) + math.factorial(n) * steps + series
    cotangent, derivative = 1 / np.tan(math.pi * (x - np.rint(x))), Polynomial([0, math.pi])
    for _ in range(n):  # each is a polynomial in the cotangent
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    reflected = -y - reduce(lambda total, c: total * cotangent + c, derivative.coef[::-1].tolist())
    if not n:
        reflected = np.where(x == np.rint(x), math.nan, reflected)
    return np.where(x < 0, reflected, y if n % 2 else -y)


_FUNCTIONS: dict[Any, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    aten.erfc: (_erfc, lambda x, y: -2 / _ROOT_PI * np.exp(-x * x)),
    aten.special_erfcx: (_erfcx, lambda x, y: 2 * x * y - 2 / _ROOT_PI),
    aten.erfinv: (lambda z: _erfinv(z, 1 - abs(z)), lambda x, y: _ROOT_PI / 2 * np.exp(y * y)),
    aten.special_ndtri: (_ndtri, lambda x, y: math.sqrt(2 * math.pi) * np.exp(y * y / 2)),
    aten.special_log_ndtr: (_log_ndtr, lambda x, y: math.sqrt(2 / math.pi) / _erfcx(-x / math.sqrt(2))),
    aten.lgamma: (_lgamma, lambda x, y: _polygamma(0, x)),
    aten.digamma: (partial(_polygamma, 0), lambda x, y: _polygamma(1, x)),
}
for _operator, _pair in _FUNCTIONS.items():
    translates(_operator)(partial(_function, *_pair))
