"""The real IPUs that run a graph.

A graph describes one shard of one replica. Each of its IPUs stands for `shards` neighbours, which run the
same code on their own parts of the weights. With 2 IPUs, 2 shards and 2 replicas:

    real IPU    0  1  2  3  4  5  6  7
    replica     0  0  0  0  1  1  1  1
    IPU         0  0  1  1  0  0  1  1
    shard       0  1  0  1  0  1  0  1
"""

from typing import NamedTuple


class System(NamedTuple):
    ipus: int = 1
    replicas: int = 1
    shards: int = 1

    @property
    def size(self) -> int:
        return self.replicas * self.ipus * self.shards

    def real(self, ipu: int, replica: int = 0, shard: int = 0) -> int:
        return (replica * self.ipus + ipu) * self.shards + shard

    def all_real(self, ipu: int) -> list[int]:
        """Those that one of the graph's IPUs stands for, replica by replica."""
        return [self.real(ipu, x, shard) for x in range(self.replicas) for shard in range(self.shards)]


ONE_IPU = System()
