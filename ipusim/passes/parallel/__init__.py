"""Tensor parallelism: the graph of a whole model becomes that of one shard. See shard.py."""
