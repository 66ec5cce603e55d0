"""Search for the fastest set-up that fits.

pieces    the model as the partitioner's chain of what cannot be split (passes/multi/balance.py)
search    profile the most promising split or remedy (compiler/remedies.py), learn from it, and repeat
mixes     the ways to share the IPUs among stages, tensor parallelism and replicas
bounds    how fast a mix could be at best, and whether it could fit, from the profiles of others
contest   a search for each mix that those bounds leave, for as long as it might win
run       `fit`: a contest for each batch size, precision and number of IPUs that is allowed
notes     what limits a plan that fits
shortfall what it would take, when nothing fits
"""

from ipusim.explore.fit.run import fit

__all__ = ["fit"]
