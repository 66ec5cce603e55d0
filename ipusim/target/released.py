"""The built-in chips of version 0.1.0, by which the files that it wrote are recognised."""

# ruff: noqa: C408
# fmt: off
_GC2: dict[str, float] = dict(
    tiles=1216, tile_bytes=262144, clock_hz=1.6e9, workers=6, vector_bytes=8, launch_cycles=82,
    reduce_setup_cycles=318, amp_units_float=8, amp_units_half=8, amp_units_half_partials=8, amp_units_fp8=0,
    amp_load_bytes_per_cycle=8.0, amp_setup_cycles=491, amp_block_cycles=172, mac_tap_cycles=7.53,
    narrow_convolutions=0, padding_cycles=24, sync_cycles=90, exchange_latency_cycles=54,
    exchange_crossing_cycles=160, exchange_turnaround_cycles=95, exchange_bytes_per_cycle=4.0,
    exchange_pair_speedup=2.0, multicast_efficiency=0.97, message_cycles=1.0, copy_setup_cycles=136,
    transpose_bytes_per_cycle=4.0, external_sync_cycles=240, link_bytes_per_second=27.7e9,
    link_payload_share=0.85, rung_links=2, link_latency_seconds=0.22e-6, link_hop_seconds=0.16e-6,
    link_rung_seconds=0.25e-6, link_senders_in_flight=107.0, rack_ipus=0, gateway_bytes_per_second=12.5e9,
    host_bytes_per_second=5.86e9, machine_ipus=4, machine_bytes_per_second=13.8e9,
    host_latency_seconds=8.75e-6, streaming_bytes=0, streaming_bytes_per_second=13.8e9, stack_bytes=3168,
    startup_code_bytes=990, step_code_bytes=24, message_code_bytes=6,
)
_GC200 = _GC2 | dict(
    tiles=1472, tile_bytes=638976, clock_hz=1.325e9, amp_units_float=16, amp_units_half_partials=16,
    amp_setup_cycles=90, amp_block_cycles=25, narrow_convolutions=1, sync_cycles=126,
    external_sync_cycles=600, link_bytes_per_second=26.4e9, rung_links=1, rack_ipus=64,
    host_bytes_per_second=11.7e9, machine_bytes_per_second=12.5e9, streaming_bytes=128_000_000_000,
    streaming_bytes_per_second=20e9,
)
_C600 = _GC200 | dict(
    clock_hz=1.5e9, amp_units_fp8=16, link_bytes_per_second=54.4e9, rack_ipus=0, host_bytes_per_second=23.4e9,
    machine_ipus=1, machine_bytes_per_second=23.4e9, streaming_bytes=0,
)
# fmt: on
CHIPS = {"gc200": _GC200, "gc2": _GC2, "bow": _GC200 | {"clock_hz": 1.85e9}, "c600": _C600}
