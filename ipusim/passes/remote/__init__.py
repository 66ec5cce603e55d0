"""Streaming memory, for weights and for the optimiser's state alike.

offload    marks what lives there. Its readers and writers stay as they are, so other passes see no change
pieces     cuts the products whose weights are too large to load at once
regions    says which loops and branches load their own weights
transfers  adds the loads and the stores, once the order of the nodes is known
sharing    lets idle IPUs take a part of each load
prefetch   starts each load early, on the I/O tiles
"""
