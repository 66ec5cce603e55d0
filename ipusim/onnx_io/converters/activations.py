"""Activation functions without an op of their own. Fusion makes each one step again."""

from ipusim import ops
from ipusim.ir import Value
from ipusim.onnx_io.registry import OnnxBuilder, check_choice, converts


@converts("Gelu")
def gelu(b: OnnxBuilder, x: Value, *, approximate: str = "none") -> Value:
    check_choice("approximation", approximate, ("none", "tanh"))
    return b(ops.GeluTanh() if approximate == "tanh" else ops.Gelu(), x)


@converts("LeakyRelu")
def leaky_relu(b: OnnxBuilder, x: Value, *, alpha: float = 0.01) -> Value:
    return b(ops.Where(), b(ops.Greater(), x, 0), x, b(ops.Mul(), x, alpha))


@converts("PRelu")
def parametric_relu(b: OnnxBuilder, x: Value, slope: Value) -> Value:
    if b.opset < 7 and slope.shape == x.shape[1:2]:
        slope = b.per_channel(slope, x)
    return b(ops.Where(), b(ops.Greater(), x, 0), x, b(ops.Mul(), x, slope))


@converts("ThresholdedRelu")
def thresholded_relu(b: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return b(ops.Where(), b(ops.Greater(), x, alpha), x, 0)


@converts("Elu")
def elu(b: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    below = b(ops.Mul(), b.apply("expm1", b(ops.Min(), x, 0)), alpha)
    return b(ops.Where(), b(ops.Greater(), x, 0), x, below)


@converts("Selu")
def selu(b: OnnxBuilder, x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    return b(ops.Mul(), elu(b, x, alpha=alpha), gamma)


@converts("Celu")
def celu(b: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    below = b.apply("expm1", b(ops.Div(), b(ops.Min(), x, 0), alpha))
    return b(ops.Where(), b(ops.Greater(), x, 0), x, b(ops.Mul(), below, alpha))


@converts("HardSigmoid")
def hard_sigmoid(b: OnnxBuilder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return b(ops.Saturate(0, 1), b(ops.Add(), b(ops.Mul(), x, alpha), beta))


@converts("HardSwish")
def hard_swish(b: OnnxBuilder, x: Value) -> Value:
    return b(ops.Mul(), x, hard_sigmoid(b, x, alpha=1 / 6))


@converts("Swish")
def swish(b: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return b(ops.Mul(), x, b(ops.Sigmoid(), b(ops.Mul(), x, alpha)))


@converts("Softplus")
def softplus(b: OnnxBuilder, x: Value) -> Value:
    """In a form whose exponential cannot overflow, and whose gradient is right at 0."""
    positive = b(ops.Greater(), x, 0)
    tail = b.apply("log1p", b(ops.Exp(), b(ops.Where(), positive, b(ops.Neg(), x), x)))
    return b(ops.Add(), b(ops.Where(), positive, x, 0), tail)


@converts("Mish")
def mish(b: OnnxBuilder, x: Value) -> Value:
    return b(ops.Mul(), x, b(ops.Tanh(), softplus(b, x)))


@converts("Softsign")
def softsign(b: OnnxBuilder, x: Value) -> Value:
    return b(ops.Div(), x, b(ops.Add(), b(ops.Abs(), x), 1))
