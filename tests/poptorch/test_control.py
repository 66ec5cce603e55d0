import math

import pytest
import torch
from torch import nn

from ipusim import ops, poptorch
from tests.poptorch.small import Net, assert_close, assert_trains_alike, numbers, options

X = numbers(4, 3)


def test_loops_and_branches_nest_and_stay_regions():
    def function(m, x):
        def step(y, count):
            def grow(y):
                y += x
                return poptorch.for_loop(2, m.fc, [y])

            [y] = poptorch.cond(y.sum() > 0, lambda: x - y, [], grow, [y])
            return y.tanh(), count + 1

        return poptorch.for_loop(50, step, [x, torch.zeros(1)])

    torch.manual_seed(0)
    model = Net(function, fc=nn.Linear(3, 3))
    inference = poptorch.inferenceModel(model, options())
    for x in (X, -X):
        assert_close(inference(x), model(x), 1e-4)
    nodes = inference._program.executable.graph.all_nodes()
    assert sum(isinstance(node.op, ops.MatMul) for node in nodes) == 1


def test_a_branch_may_give_constants_or_be_known():
    def function(flag):
        [y] = poptorch.cond(flag, lambda: torch.ones(2), [], lambda: torch.zeros(2), [])
        return poptorch.cond(torch.tensor(False), torch.sin, [y], torch.cos, [y])

    inference = poptorch.inferenceModel(function, options(2))
    assert_close(inference(torch.tensor([True, False])), [torch.tensor([1.0, 1, 0, 0]).cos()])


def test_torchs_own_cond_stays_in_its_block():
    def function(x):
        with poptorch.Block(ipu_id=0):
            x = x * 2
        with poptorch.Block(ipu_id=1):
            return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    inference = poptorch.inferenceModel(function, options(2))
    assert_close(inference(torch.tensor([1.0, -1])), torch.tensor([math.sin(2), math.cos(-2)]))
    assert inference.profile().ipus == 2


def leak(m, x):
    inner = []
    return poptorch.for_loop(2, lambda y: (inner.append(y + 1), y * 2)[1], [x]), inner[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: poptorch.for_loop(2, lambda y: y + m.total[0].add_(1), [x]), "from outside in place"),
        (lambda m, x: poptorch.for_loop(2, torch.sum, [x]), "must be alike"),
        (lambda m, x: poptorch.cond(x[0, 0], torch.sum, [x], torch.exp, [x]), "must be alike"),
        (lambda m, x: poptorch.dynamic_slice(x, 0, x[0, 0], 5, 1), "size from 1 to 4"),
        (leak, "used outside"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(poptorch.Error, match=message):
        poptorch.inferenceModel(Net(function, total=torch.zeros(2)), options())(X)


def test_training_has_no_loops():
    with pytest.raises(poptorch.Error, match="only supported in inference"):
        poptorch.trainingModel(Net(lambda m, x: poptorch.for_loop(2, m.fc, [x]), fc=nn.Linear(3, 3)))(X)


def test_a_cache_is_updated_and_sliced_where_the_input_says():
    def function(m, row, start):
        m.cache.copy_(poptorch.dynamic_update(m.cache, row, 0, start, 1))
        return poptorch.dynamic_slice(m.cache, 0, start - 2, 3, 2)

    expected = torch.zeros(6, 3)
    inference = poptorch.inferenceModel(Net(function, cache=expected.clone()), options())
    for start, row in enumerate(X, 2):
        expected[start] = row
        assert_close(inference(row[None], torch.tensor([start])), expected[start - 2 : start + 1 : 2])


def test_slices_have_gradients():
    def function(m, x, start):
        y = poptorch.dynamic_update(
            m.fc(x), poptorch.dynamic_slice(m.fc(x), 1, start, 1, 1) ** 2, 1, start + 1, 1
        )
        return poptorch.identity_loss(y * x, "mean")

    assert_trains_alike(Net(function, fc=nn.Linear(3, 3)), [X, torch.tensor([1])])
