"""What an export to ONNX loses, and the rest of what autograd knows: kept, or refused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ipusim
from tests.torch_io.eager import SMALL_CHIP, Function, assert_runs_alike, assert_trains_alike

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([0, 2, 2, 1, 3])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return -ctx.factor * dy, None


class SignAndProduct(torch.autograd.Function):
    @staticmethod
    def forward(x, y):
        return x.sign(), x * y, x.argmax()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, d_sign, d_product, _):
        x, y = ctx.saved_tensors
        dx = d_sign.clone()
        dx[x.abs() > 1] = 0
        return dx + d_product * y, d_product * x if ctx.needs_input_grad[1] else None


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, dy):
        return torch.from_numpy(dy.numpy() * 3)


reverse = Reversed.apply


def under(mode):
    def forward(m, x):
        with mode():
            teacher = m.b(x).relu_()
        return m.a(x) * teacher.clone() + m.b(x)

    return forward


def enabled_again(m, x):
    with torch.no_grad():
        teacher = m.a(x)
        with torch.enable_grad():
            student = m.b(x)
        target = student + teacher
    return student * target * m.a(x)


def without_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return under(torch.no_grad)(m, x)


def looked_at(m, x):
    y = m.a(x)
    with torch.no_grad():
        scale = y.float().contiguous().abs().max() + m.a.weight.T.sum()
    return y / scale


def frozen_meanwhile(m, x):
    m.b.requires_grad_(False)
    judged = m.b(m.a(x))
    m.b.requires_grad_(True)
    return judged + m.b(x)


def written_in_place(m, x):
    y = m.a(x)
    y[1:3, ::2] = m.b(x)[:2, :2].detach()
    y[0] *= 2
    return y


def mean_by_index(m, x):
    index = IDS[:, None].expand(5, 4)
    return m.b(x).scatter_reduce(0, index, m.a(x), "mean", include_self=False)


KEPT = {
    "detach": lambda m, x: m.a(x) * m.b(x).detach(),
    "data": lambda m, x: m.a(x) * m.b.weight.data.sum() + m.b(x).data,
    "straight through": lambda m, x: (y := m.a(x)) + (y.round() - y).detach(),
    "a gradient of zero": lambda m, x: m.a(x) + m.b(x).round(),
    "no_grad": under(torch.no_grad),
    "inference_mode": under(torch.inference_mode),
    "a cast that does nothing": looked_at,
    "frozen meanwhile": frozen_meanwhile,
    "enable_grad": enabled_again,
    "autocast off": without_autocast,
    "requires_grad_": lambda m, x: m.a(x) * m.b(x).detach_().requires_grad_(False),
    "torch.tensor": lambda m, x: m.a(x) * torch.tensor(m.b(x)),
    "in place": written_in_place,
    "padding_idx": lambda m, x: F.embedding(IDS, m.a.weight, padding_idx=2) * x,
    "label smoothing": lambda m, x: F.cross_entropy(m.a(x), IDS, label_smoothing=0.3),
    "scatter's mean": mean_by_index,
    "batch norm": lambda m, x: m.norm(m.a(x)) * x,
    "a Function": lambda m, x: m.b(reverse(m.a(x), 0.5)),
    "a Function of several": lambda m, x: sum(SignAndProduct.apply(m.a(x), m.b(x))),
    "a Function of an input": lambda m, x: SignAndProduct.apply(m.a(x), x)[0] * x,
    "a backward that is not needed": lambda m, x: m.a(Opaque.apply(x)),
    "checkpoint": lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False),
    "reentrant checkpoint": lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True),
}


def scored(function):
    torch.manual_seed(0)
    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)}
    return Function(lambda m, x: function(m, x).sin().mean(), **parts)


def train(module, **options):
    return ipusim.compile(
        module, (X,), target=SMALL_CHIP, loss="output", optimizer=ipusim.optim.SGD(), **options
    )


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", KEPT)
def test_it_trains_as_in_pytorch(name):
    assert_trains_alike(scored(KEPT[name]), (X,))


@pytest.mark.parametrize("name", ["no_grad", "a Function of several"])
def test_an_inference_needs_no_gradient(name):
    assert_runs_alike(scored(KEPT[name]), (X,))


def test_an_exported_program_keeps_its_stops():
    program = torch.export.export(scored(under(torch.no_grad)), (X,))
    printed, expected = str(program), train(scored(under(torch.no_grad)))
    trainer = ipusim.compile(program, target=SMALL_CHIP, loss="output", optimizer=ipusim.optim.SGD())
    for each in (trainer, expected):
        each.run(dict.fromkeys(each.inputs, X))
    np.testing.assert_equal(trainer.weights(), expected.weights())
    assert str(program) == printed


def test_the_callers_grad_mode_does_not_matter():
    module = scored(KEPT["a Function"])
    with torch.inference_mode():
        trainer = train(module)
    assert sorted(trainer.profile().setup.trained) == ["a.bias", "a.weight", "b.bias", "b.weight"]


def test_a_functions_backward_works_in_half():
    assert_trains_alike(scored(KEPT["a Function"]), (X,), tolerance=1e-2, precision="half")


def test_frozen_parameters_stay():
    module = scored(lambda m, x: m.b(m.a(x)))
    module.b.weight.requires_grad_(False)
    assert "b.weight" not in assert_trains_alike(module, (X,)).profile().setup.trained


def test_a_part_may_be_reached_in_several_ways():
    module = scored(lambda m, x: m.again(m.a(m.norm(x @ m.listed[0]))) * x)
    module.again, module.listed = module.norm, [module.b.weight]
    assert_trains_alike(module, (X,))


def test_equal_parameters_are_not_tied():
    module = scored(lambda m, x: m.b(m.a(x)))
    module.b.load_state_dict(module.a.state_dict())
    assert_trains_alike(module, (X,))


def test_a_layer_in_evaluation_mode_keeps_its_statistics():
    module = scored(KEPT["batch norm"])
    module(X)
    module.norm.eval()
    assert_trains_alike(module, (X,))


def test_dropout_follows_the_mode_and_masks_the_gradient():
    module = Function(lambda m, x: m.drop(m.w).sum(), w=nn.Parameter(torch.ones(4000)), drop=nn.Dropout(0.25))
    for is_training, steps in ((True, [0, 0.75**-1]), (False, [1])):
        trainer = ipusim.compile(
            module.train(is_training), (X,), loss="output", optimizer=ipusim.optim.SGD(lr=1)
        )
        loss, moved = trainer.run({})["loss"], 1 - trainer.weights()["w"]
        np.testing.assert_allclose(np.unique(moved), steps, 1e-6)
        np.testing.assert_allclose([moved.sum(), loss], [loss, 4000], 0.04)


def hooked_tensor(m, x):
    (y := m.a(x)).register_hook(torch.neg)
    return y


def clamped_unseen(m, x):
    y = m.a(x)
    with torch.no_grad():
        y.clamp_(0, 1)
    return y


def clamped_weight(m, x):
    m.a.weight.data.clamp_(-0.1, 0.1)
    return m.a(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: Opaque.apply(m.a(x)), "backward of the autograd.Function Opaque"),
        (hooked_tensor, "hook on a tensor"),
        (clamped_unseen, "unseen by autograd"),
        (clamped_weight, "changes the parameter 'a.weight'"),
    ],
)
def test_what_training_cannot_honour_is_refused_but_infers(function, message):
    with pytest.raises(ipusim.Error, match=message):
        train(scored(function))
    assert_runs_alike(scored(function), (X,))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: m.b.register_full_backward_hook(lambda *_: None), "'b' has a backward hook"),
        (lambda m: m.a.bias.register_hook(torch.neg), "'a.bias' has a hook"),
        (lambda m: setattr(m.b, "weight", nn.Parameter(m.a.weight.T)), "share memory"),
        (lambda m: setattr(m, "function", lambda m, x, t=m.a.weight.T: (m.a(x) @ t).sum()), "share memory"),
    ],
)
def test_hooks_and_shared_memory_are_refused_in_training(spoil, message):
    spoil(module := scored(lambda m, x: m.b(m.a(x))))
    with pytest.raises(ipusim.Error, match=message):
        train(module)


def branch(function):
    def forward(m, x):
        y = m.a(x)
        if torch.compiler.is_exporting():
            return torch.cond(y.sum() > 0.5, lambda y: function(m, y), torch.cos, (y,))
        return function(m, y) if y.sum() > 0.5 else y.cos()

    return forward


def counted(m, x):
    return torch.while_loop(
        lambda i, y: i < 3, lambda i, y: (i + 1, m.b(y).tanh()), (torch.tensor(0), m.a(x))
    )[1]


def until_small(m, x):
    return torch.while_loop(lambda y: y.abs().max() > 0.2, lambda y: (y * m.b.bias.sigmoid(),), (m.a(x),))[0]


REGIONS = {
    "cond": (branch(lambda m, y: m.b(y)), "If"),
    "detach in a branch": (branch(lambda m, y: y * m.b(y).detach()), "If"),
    "no_grad in a branch": (branch(under(torch.no_grad)), "If"),
    "counted loop": (counted, "Scan"),
    "loop that data ends": (until_small, "While"),
}


@pytest.mark.parametrize("name", REGIONS)
def test_branches_and_loops_are_regions(name):
    function, op = REGIONS[name]
    module = scored(function)
    module.a.bias.data += 0.3
    assert f"= {op}(" in str(assert_trains_alike(module, (X,)).graph)


def test_a_function_that_only_pytorch_has_captured_is_refused_in_training():
    with pytest.raises(ipusim.Error, match="Function Reversed cannot be captured in a branch"):
        train(scored(branch(lambda m, y: m.b(reverse(y, 0.5)))))
    program = torch.export.export(scored(KEPT["a Function"]), (X,))
    with pytest.raises(ipusim.Error, match="Function Reversed cannot be captured"):
        ipusim.compile(program, loss="output", optimizer=ipusim.optim.SGD())
