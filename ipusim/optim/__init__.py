"""Optimisers, with PyTorch's names, keywords and defaults."""

from ipusim.optim.optimizer import Optimizer
from ipusim.optim.pytorch import SGD, Adadelta, Adagrad, Adam, AdamW, Lamb, RMSprop, by_name
from ipusim.optim.values import Tunable

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lamb",
    "Optimizer",
    "RMSprop",
    "Tunable",
    "by_name",
]
