"""Training moves the model's parameters and nothing else, along PyTorch's gradients."""

import numpy as np
import pytest

import ipusim
from ipusim.optim import SGD
from tests.support.onnx_models import SMALL, parse

X = {"x": np.array([[1, -2, 3, -4], [0.5, -1, 2, 1]], np.float32)}


def f32(x):
    return np.array(x, np.float32)


def trainer(model, **options):
    defaults = {"target": SMALL, "loss": ipusim.MeanSquaredError(), "optimizer": SGD(lr=0.1)}
    return ipusim.compile(model, **defaults | options)


def trained(model, **options):
    return set(trainer(model, **options).profile().setup.trained)


@pytest.mark.parametrize("layer", ["h = Gemm(x, w, b)", "p = MatMul(x, w)  h = Add(b, p)"])
def test_a_layers_weights_of_one_element_train_and_literals_do_not(layer):
    text = f"""(float[2, 4] x) => (y) {{
        {layer}  a = PRelu(h, slope)  s = Mul(a, scale)  e = Add(s, epsilon)  y = Pow(e, two)
    }}"""
    ones = {"b": f32([0.5]), "slope": f32([0.25]), "scale": f32(2), "epsilon": f32([1e-5]), "two": f32([2])}
    assert trained(parse(text, w=np.ones((4, 1), np.float32), **ones)) == {"w", "b", "slope"}


def test_a_scalar_that_pytorch_names_trains():
    model = parse(
        "(float[2, 4] x) => (y) { a = Mul(x, logit_scale)  y = Add(a, val_3) }",
        logit_scale=f32(2),
        val_3=f32(1),
    )
    model.producer_name = "pytorch"
    assert trained(model) == {"logit_scale"}


def test_a_branch_on_a_parameter_of_one_element_is_not_baked_in():
    text = """(float[1] x) => (y) {
        positive = Greater(gate, val_0)  s = Mul(x, gate)
        y = If(positive) <then_branch = a () => (t) { t = Identity(s) },
                          else_branch = b () => (e) { e = Neg(s) }>
    }"""
    model = parse(text, gate=f32([1]), val_0=f32(0))
    model.producer_name = "pytorch"
    compiled, batch = trainer(model, optimizer=SGD(lr=1)), {"x": [1], "targets": [0]}
    compiled.run(batch)
    assert compiled.weights()["gate"] == [-1] and compiled.run(batch)["y"] == [1]


def test_a_batch_norm_that_is_applied_twice():
    text = """(float[2, 1] x) => (y) {
        a, m1, v1 = BatchNormalization<training_mode = 1>(x, scale, bias, mean, variance)
        shifted = Add(x, ten)
        b, m2, v2 = BatchNormalization<training_mode = 1>(shifted, scale, bias, mean, variance)
        y = Add(a, b)
    }"""
    compiled = trainer(
        parse(text, scale=f32([1]), bias=f32([0]), mean=f32([0]), variance=f32([1]), ten=f32(10))
    )
    compiled.run({"x": [[0], [2]], "targets": [[0], [0]]})
    np.testing.assert_allclose(compiled.weights()["mean"], [0.9 * 0.1 + 0.1 * 11], 1e-6)


@pytest.mark.parametrize(
    ("body", "w", "slopes"),
    [
        ("y = LeakyRelu<alpha = 0.25>(w)", [-1, 0, 1], [0.25, 0.25, 1]),
        ("y = PRelu(w, quarter)", [-1, 0, 1], [0.25, 0.25, 1]),
        ("y = Clip(w, zero, six)", [0, 1, 6], [0, 1, 0]),
        ("y = Clip(w, zero)", [-1, 0, 1], [0, 1, 1]),
        ("y = Max(w, zero)", [-1, 0, 1], [0, 1, 1]),
        ("twice = Add(w, w)  y = Max(w, twice)", [-1, 0, 1], [1, 1.5, 2]),
        ("y = HardSigmoid<alpha = 0.25>(w)", [-2, 0, 2], [0, 0.25, 0]),
        (
            "m = ReduceMean(w)  c = Sub(w, m)  s = Mul(c, c)  v = ReduceMean(s)  y = Sqrt(v)",
            [2, 2, 2],
            [0] * 3,
        ),
    ],
)
def test_pytorchs_slope_at_a_kink(body, w, slopes):
    text = f"() => (loss) {{ {body}  loss = ReduceSum<keepdims = 0>(y) }}"
    model = parse(text, w=f32(w), zero=f32(0), six=f32(6), quarter=f32(0.25))
    assert trainer(model, loss="loss", anchors="Gradient___w").run({})["Gradient___w"].tolist() == slopes


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [{"dynamo": True, "optimize": False}, {"dynamo": True}, {"dynamo": False}], ids=str
)
def test_an_export_trains_as_its_module_does(flags, tmp_path):
    import torch
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.act, self.head = nn.Linear(4, 4), nn.PReLU(), nn.Linear(4, 1)
            self.temperature = nn.Parameter(torch.tensor(1.5))
            self.loss = nn.CrossEntropyLoss(weight=torch.rand(4))
            self.register_buffer("frequencies", torch.rand(4), persistent=flags["dynamo"])

        def forward(self, x, labels):
            h = self.act(self.first(torch.sin(x * self.frequencies) * torch.tensor([1.0, 2, 3, 4])))
            return self.loss(h / self.temperature, labels) + 0.3 * self.head(h).square().mean()

    torch.manual_seed(0)
    network, batch = Network(), (torch.from_numpy(X["x"]), torch.tensor([0, 3]))
    names = {"input_names": ["x", "labels"], "output_names": ["loss"]}
    torch.onnx.export(network, batch, tmp_path / "m.onnx", verbose=False, **names, **flags)
    compiled, optimizer = (
        trainer(tmp_path / "m.onnx", loss="loss"),
        torch.optim.SGD(network.parameters(), 0.1),
    )
    for _ in range(3):
        optimizer.zero_grad()
        (loss := network(*batch)).backward()
        optimizer.step()
        assert compiled.run(X | {"labels": [0, 3]})["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert len(compiled.profile().setup.trained) == len(list(network.parameters()))
    if flags.get("optimize") is False:
        assert compiled.weights().keys() == network.state_dict().keys()
        for name, tensor in network.state_dict().items():
            np.testing.assert_allclose(compiled.weights()[name], tensor, 1e-5, 1e-6)
