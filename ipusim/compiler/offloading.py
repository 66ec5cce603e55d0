"""The passes that use streaming memory for weights, as the options configure them."""

from ipusim.compiler.distribution import Partition
from ipusim.compiler.optimizing import inspects_gradients
from ipusim.compiler.options import Options
from ipusim.errors import Error
from ipusim.ir import Graph
from ipusim.passes.remote import offload
from ipusim.passes.remote.pieces import cut_large_weights
from ipusim.passes.remote.prefetch import prefetch_weights
from ipusim.passes.remote.room import Room
from ipusim.passes.remote.sharing import share_loads
from ipusim.passes.remote.transfers import add_transfers
from ipusim.target import Target
from ipusim.tile.system import System


def offload_weights(graph: Graph, options: Options, target: Target) -> None:
    if not target.streaming_bytes:
        raise Error(
            f"offload_weights needs streaming memory, but {target.name} has none; choose gc200 or bow, or "
            "set the target's streaming_bytes"
        )
    offload.offload_weights(graph, target, options.returns)
    if options.accumulation == 1 and inspects_gradients(options):
        offload.offload_waiting_gradients(graph)
    cut_large_weights(graph, Room.of(graph, target, options.io_tiles))


def transfers(graph: Graph, options: Options, target: Target) -> None:
    add_transfers(graph, Room.of(graph, target, options.io_tiles))


def share(graph: Graph, options: Options, target: Target) -> None:
    """Let idle IPUs load offloaded weights for the IPU that is at work."""
    share_loads(graph, target, System(graph.facts(Partition).ipus, options.replicas, options.tensor_parallel))


def prefetch(graph: Graph, options: Options, target: Target) -> None:
    """Start each load of offloaded weights early, on the I/O tiles."""
    prefetch_weights(graph, Room.of(graph, target, options.io_tiles))
