"""Which elements are in which replica's shard. A shard is a run, in row-major order."""

import math
from collections.abc import Sequence

import numpy as np

from ipusim.dtypes import Array, Shape


def split(whole: Array, replicas: int) -> Array:
    """[replicas, shard], padded with zeros."""
    return np.pad(whole.reshape(-1), (0, -whole.size % replicas)).reshape(replicas, -1)


def join(shards: Sequence[Array], shape: Shape) -> Array:
    return np.concatenate(shards)[: math.prod(shape)].reshape(shape)
