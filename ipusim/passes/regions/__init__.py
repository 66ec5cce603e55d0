"""The passes over loops and branches. ops/scopes.py describes their open form, and ops/regions.py the closed.

trips.py    what the profile charges where data decides
divide.py   share a conditional out among pipeline stages
hoist.py    take out of a loop what does not vary
close.py    open regions become closed ones
copying.py  copy nodes between a graph and a region, which is also how a closed one is opened again
trim.py     drop the results and operands that nothing needs
"""
