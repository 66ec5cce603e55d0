"""The memory elements of a tile, worked out byte by byte."""


def elements(addresses, regions):
    tile_bytes, interleaved_start, size = regions
    return {
        ("plain", x // size) if x < interleaved_start else ("interleaved", (tile_bytes - 1 - x) // (2 * size))
        for x in addresses
    }
