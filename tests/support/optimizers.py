"""The optimisers' equations in float64. Each takes a weight, its true gradient and its state."""

import numpy as np

import ipusim
from tests.support.onnx_models import parse
from tests.support.training import initial_weights, mlp_gradients


def sgd(w, g, state, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False):
    g = g + weight_decay * w
    v = state["v"] = momentum * state.get("v", 0) + (1 - dampening) * g
    return w - lr * (g + momentum * v if nesterov else v)


def adam(w, g, state, lr, mode="Adam", beta1=0.9, beta2=0.999, eps=1e-6, weight_decay=0, l2=False, cap=10):
    x = g + weight_decay * w * l2
    t = state["t"] = state.get("t", 0) + 1
    m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * x
    if mode == "AdaMax":
        v = state["v"] = np.maximum(beta2 * state.get("v", 0), abs(x))
        u = m / (1 - beta1**t) / (v + eps)
    else:
        v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * x**2
        t = np.inf if mode.endswith("NoBias") else t
        u = m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + eps)
    u = u + weight_decay * w * (not l2)
    trust = min(np.linalg.norm(w), cap) / np.linalg.norm(u) if mode.startswith("Lamb") and cap else 1
    return w - lr * trust * u


def adaptive(
    w, g, state, lr, mode="RMSProp", alpha=0.99, momentum=0, eps=1e-6, weight_decay=0, l2=False, tf=False
):
    x = g + weight_decay * w * l2
    old, second = state.get("s1", 1.0 if tf else 0.0), state.get("s2", 0.0)
    squares = state["s1"] = old + x**2 if mode == "AdaGrad" else alpha * old + (1 - alpha) * x**2
    if mode == "CenteredRMSProp":
        state["s2"] = alpha * second + (1 - alpha) * x
        squares = squares - state["s2"] ** 2
    u = x / np.sqrt(squares + eps) if tf else x / (np.sqrt(squares) + eps)
    if mode == "AdaDelta":
        u = x * np.sqrt(second + eps) / np.sqrt(squares + eps)
        state["s2"] = alpha * second + (1 - alpha) * u**2
    decay = weight_decay * w * (not l2)
    if tf and momentum:
        state["s3"] = momentum * state.get("s3", 0) + lr * u
        return w - state["s3"] - decay
    state["s3"] = momentum * state.get("s3", 0) + u
    return w - lr * (state["s3"] + decay)


def trained(step, batches, clip=None, scale=1):
    """The MLP's weights after `step(name, w, g, state, index)` on each batch."""
    weights = {name: w.astype(float) for name, w in initial_weights().items()}
    states = {name: {} for name in weights}
    for index, batch in enumerate(batches):
        gradients = {name: g * scale for name, g in mlp_gradients(weights, batch).items()}
        norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
        factor = min(1, clip / (norm + 1e-6)) if clip else 1
        weights = {
            name: step(name, w, gradients[name] * factor, states[name], index) for name, w in weights.items()
        }
    return weights


def uniformly(rule, **hypers):
    return lambda name, w, g, state, index: rule(w, g, state, **hypers)


def driven(optimizer, w, **options):
    """A trainer of loss = sum(w * g), so that the input g is the gradient."""
    body = "{ product = Mul(w, g)  loss = ReduceSum<keepdims = 0>(product) }"
    model = parse(f"(float[{len(w)}] g) => (float loss) {body}", 17, w=np.float32(w))
    target = ipusim.Target.load("gc200", tiles=4)
    return ipusim.compile(model, loss="loss", optimizer=optimizer, target=target, **options)


def stepped(model, gradients, mode="buffers"):
    for g in gradients:
        model.run({"g": np.broadcast_to(np.float32(g), model.inputs["g"].shape)}, mode=mode)
    return model.weights()["w"]
