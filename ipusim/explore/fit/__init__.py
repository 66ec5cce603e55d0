"""Search for the fastest set-up that fits.

pieces    the model as the partitioner's chain of what cannot be split (passes/multi/balance.py)
measure   what one profile says of each piece, from which the partitioner predicts any other split
search    profile the most promising split or remedy (compiler/remedies.py), learn from it, and repeat
run       `fit`: a search for each batch size, precision and number of IPUs that is allowed
"""

from ipusim.explore.fit.run import fit

__all__ = ["fit"]
