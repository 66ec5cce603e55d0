"""State: variables that a model hands from one micro-batch to the next, such as a cache or a running mean.

Each has one `Assign` of its next value. Until the graph is scheduled, nothing overwrites it.
"""
