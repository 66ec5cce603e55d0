"""Tensor parallelism: the graph of a whole model becomes that of one shard. In reading order:

ways         the axes along which each kind of op can be divided
sites, flow  the graph as a flat list, and what is known of it beforehand
choose       picks a way for each site
families     agrees on the units, such as heads, of each division
spread       gives each unit to several shards, if there are enough
plan         repeats choose and families until they suit each other, and delays sums
shard        is the pass. It rewrites each node with local and loss, and its operands with conversions

An op that needs all of a divided axis, or that has no rule in `ways`, gets its operands whole by an
all-gather, and runs on every shard.
"""
