"""Predictions beside measurements from real IPUs.

A row's `workload` is JSON with the keys below. Any workload may give `clock_hz`, and other keys are notes.

"op":
    matmul, fully_connected, matmul_then_axpby
        m, k, n, groups, dtype, partials, tiles, available_memory_proportion. The first two also take
        passes, a list of fwd, bwd and wu.
    gemm_square
        As matmul, with n for all three sizes. Without n, it finds the largest multiple of 128 that fits.
    conv2d
        batch, field, kernel, stride, dilation, in_channels, out_channels, and the rest as for matmul. The
        padding is "same" or "valid", or is given as padding_lower and padding_upper.
    max_pool
        As conv2d, with channels.
    decode_attention
        batch, heads, head_dim, sequence, queries, dtype, partials, kv, chunk_positions. kv says where the
        keys and values are, and starts with "tile memory" or "streaming memory". On the tiles they lie as
        the matmuls like, unless kv has the word "linear". From streaming memory they are read
        chunk_positions at a time.
    per_tile_matmul
        m, k, n, dtype, partials, tiles, conv_units, weight_load_bits, flops
    add, subtract, multiply, divide, reduce_add_to_scalar
        elements_per_tile, tiles, dtype, topology, counter_overhead_included
    cast
        src, dst, elements_per_tile, tiles, vertex
    reduce_add, reduce_square_add, reduce_max, reduce_min
        shape, dims, dtype, tiles

"pattern":
    p2p_random, broadcast, gather, scatter, all_to_all
        tiles, message_bytes, topology
    p2p_one_way, p2p_both_ways, p2p_random_system_wide
        transfers, message_bytes, topology. Each message goes to the IPU that mirrors its own.

    A topology is on_chip, same_board, adjacent_board_direct, adjacent_board_indirect or ladderN. With other_
    in front of a pair, the root is on one IPU and all the other tiles are on the second. Messages called
    "large" have 64 KiB.

A row of the kind "host":
    direction (host_to_ipu or ipu_to_host), tiles, bytes_per_tile, topology

"model":
    An example's name
        batch, sequence, precision, partials, available_memory_proportion, ipus, io_tiles, io_overlapped,
        input_dtype or input, includes_host_io, fused_gelu
    An example's name, with "mode": "training"
        ipus (in all), replicas, micro_batch, gradient_accumulation, precision, partials, optimizer,
        available_memory_proportion. Or an MLPerf job's config, as in the mlperf rows of published.csv.
    vit
        As in the vit-c600 rows of published.csv.

The metrics and their units:
    latency, time, cycles, max_tile_compute_cycles, step_time (of one update)
        cycles, s, ms, us, ns
    epoch_time, block_time
        The same. The workload gives samples_per_epoch or samples_per_block.
    throughput
        GFLOP/s, TFLOP/s, samples/s
    bandwidth, aggregate_bandwidth, input_bandwidth, each also with _per_tile
        MB/s, GB/s, TB/s, Gbit/s
    mean_tile_memory, max_tile_memory, total_memory
        bytes, KiB, MiB
    fits
        bool, as 1 or 0. A verdict is right or wrong, and counts towards no error.
    largest_n_that_fits
        elements

`ipusim validate --json` gives the errors in `kinds`, and `rows`. Each row has its id, predicted, measured,
unit, kind, use, error, fits and reason.
"""

from ipusim.accuracy.compare import Comparison, Errors, errors_by_kind, validate
from ipusim.accuracy.figure import plot
from ipusim.accuracy.left_out import validate_left_out
from ipusim.accuracy.measurements import Measurement, read_measurements

__all__ = [
    "Comparison",
    "Errors",
    "Measurement",
    "errors_by_kind",
    "plot",
    "read_measurements",
    "validate",
    "validate_left_out",
]
