"""What the tests of the executor share."""

import copy

import torch

import ipusim
from ipusim import poptorch

CHIP = ipusim.Target.load("gc200", tiles=16)  # plans faster, and computes the same


def options(iterations=1, accumulation=1, replicas=1):
    made = poptorch.Options().setTarget(CHIP).deviceIterations(iterations).replicationFactor(replicas)
    made.Training.gradientAccumulation(accumulation)
    return made


class Net(torch.nn.Module):
    """A function of the module and the inputs. Of the module's parts, plain tensors are buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def forward(self, *xs):
        return self.function(self, *xs)


def numbers(*shape):
    return torch.arange(torch.Size(shape).numel()).mul(1.7).sin().reshape(shape)


def assert_close(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def assert_trains_alike(model, inputs, given=None, loss=lambda returned: returned):
    """Two updates, each the mean over its micro-batches. Returns the executor."""
    given = given or options()
    eager = copy.deepcopy(model)
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.1)
    trainer = poptorch.trainingModel(model, given, torch.optim.SGD(model.parameters(), lr=0.1))
    terms = given.micro_batches // given.device_iterations
    for _ in range(2):
        trainer(*inputs)
        for index, micro_batch in enumerate(
            zip(*(x.chunk(given.micro_batches) for x in inputs), strict=True), 1
        ):
            (loss(eager(*micro_batch)) / terms).backward()
            if index % terms == 0:
                optimizer.step()
                optimizer.zero_grad()
    assert_close(model.state_dict(), eager.state_dict())
    return trainer
