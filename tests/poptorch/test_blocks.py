import pytest
import torch
from torch import nn

from ipusim import ops, poptorch
from ipusim.ir import Kind
from ipusim.poptorch import AutoStage, Block, PipelinedExecution, ShardedExecution, Stage
from tests.poptorch.small import Net, assert_close, assert_trains_alike, numbers, options

X = numbers(10, 4)


def chain(*ipus):
    layers = [nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh()) for _ in ipus]
    for name, layer, ipu in zip("abc", layers, ipus, strict=False):
        assert poptorch.BeginBlock(layer, name, ipu) is layer
    return Net(lambda m, x: nn.functional.mse_loss(m.layers(x), x), layers=nn.Sequential(*layers))


def graph(executor):
    return executor._program.executable.graph


def positions(executor):
    """The IPU and stage of each layer's first matmul."""
    nodes = [
        node for node in graph(executor) if isinstance(node.op, ops.MatMul) and not node.settings.backward
    ]
    return [(node.settings.ipu, node.settings.stage) for node in nodes if ".0/" in node.name]


@pytest.mark.parametrize(
    ("strategy", "ipus", "expected"),
    [
        (PipelinedExecution(), (0, 1, 1), [(0, 0), (1, 1), (1, 1)]),
        (PipelinedExecution(AutoStage.AutoIncrement), (0, 1, 0), [(0, 0), (1, 1), (0, 2)]),
        (PipelinedExecution(["a", "b"], "c"), (None,) * 3, [(0, 0), (0, 0), (1, 1)]),
        (ShardedExecution(Stage("a", "c").ipu(1), Stage("b")), (0, 0, 0), [(1, None), (0, None), (1, None)]),
    ],
)
def test_strategies_place_the_blocks_and_train_alike(strategy, ipus, expected):
    trainer = assert_trains_alike(chain(*ipus), [X], options(accumulation=5).setExecutionStrategy(strategy))
    assert positions(trainer) == expected
    assert bool(graph(trainer).with_kind(Kind.RECOMPUTED)) == strategy.is_pipelined


def test_a_pipeline_needs_enough_micro_batches_until_its_blocks_are_removed():
    model = chain(0, 1)
    with pytest.raises(poptorch.Error, match=r"at least 2 .* deviceIterations"):
        poptorch.inferenceModel(model, options())(X)
    with pytest.raises(poptorch.Error, match="already"):
        poptorch.BeginBlock(model.layers[1])
    assert "BeginBlock(user_id=b, ipu_id=1) Sequential(" in poptorch.module_repr(model)
    poptorch.removeBlocks(model)
    assert_close(poptorch.inferenceModel(model, options())(X), model(X))


def test_blocks_of_code():
    @poptorch.BlockFunction(ipu_id=1)
    def second(x):
        return x.sin()

    def function(x, stray=False):
        with Block(ipu_id=0):
            x = x.exp()
        return second(x + 1 if stray else x)

    inference = poptorch.inferenceModel(function, options(2))
    assert_close(inference(X), function(X))
    assert inference.profile().ipus == 2 and inference.profile().pipeline_cycles
    with pytest.raises(poptorch.Error, match="No active Block: add"):
        poptorch.inferenceModel(function, options(2))(X, stray=True)
    with pytest.raises(poptorch.Error, match="no stage"):
        poptorch.inferenceModel(function, options().setExecutionStrategy(ShardedExecution("0")))(X)


def test_a_checkpoint_is_stashed():
    def stashes(model):
        trainer = assert_trains_alike(model, [X], options(accumulation=5))
        return len(graph(trainer).with_kind(Kind.STASHED))

    model = chain(0, 1)
    model.layers[0][1].register_forward_hook(lambda m, x, y: poptorch.recomputationCheckpoint([y])[0])
    assert stashes(model) == stashes(chain(0, 1)) + 1


def test_hints_reach_the_product_that_they_follow():
    def function(m, x):
        x = poptorch.set_available_memory(m.second(m.first(x)).relu(), 0.25)
        return poptorch.serializedMatMul(x, m.last, poptorch.MatMulSerializationMode.OutputChannels, 2)

    model = Net(
        function, first=nn.Linear(4, 4), second=nn.Linear(4, 4), last=nn.Parameter(torch.randn(4, 16))
    )
    inference = poptorch.inferenceModel(model, options())
    assert_close(inference(X), model(X))
    products = [node for node in graph(inference) if isinstance(node.op, ops.MatMul)]
    assert [node.settings.memory_proportion for node in products] == [None, 0.25, None]
    assert products[-1].op.pieces == 2
