"""Optimisers, with PyTorch's names, keywords and defaults. Each is one class in one file."""

from ipusim.optim.adadelta import Adadelta
from ipusim.optim.adagrad import Adagrad
from ipusim.optim.adam import Adam, AdamW
from ipusim.optim.base import Optimizer, by_name, optimizer, registered
from ipusim.optim.batching import Handling
from ipusim.optim.lamb import Lamb
from ipusim.optim.lars import Lars
from ipusim.optim.rmsprop import RMSprop
from ipusim.optim.sgd import SGD
from ipusim.optim.step import Step
from ipusim.optim.values import Bounds, Tunable, hyper

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Bounds",
    "Handling",
    "Lamb",
    "Lars",
    "Optimizer",
    "RMSprop",
    "Step",
    "Tunable",
    "by_name",
    "hyper",
    "optimizer",
    "registered",
]
