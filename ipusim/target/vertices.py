"""The rows and columns of a target's table of vertices. Every figure in it is worker cycles.

The loops are those of the real tile. They scale with `workers` and `vector_bytes`, but no figure can turn a
loop over single elements into one over vectors. Floating types without a column cost what float does.
"""

from typing import NamedTuple


class Row(NamedTuple):
    columns: tuple[str, ...]
    meaning: str


def _rows(names: str, columns: str, meaning: str) -> dict[str, Row]:
    return dict.fromkeys(names.split(), Row(tuple(columns.split()), meaning))


VECTOR_LOOPS = _rows(
    "add subtract multiply divide add_scalar subtract_scalar multiply_scalar divide_scalar "
    "floor_divide remainder fmod maximum minimum compare not_equal where dropout "
    "negative square reciprocal sqrt rsqrt round exp expm1 log log1p sinh cosh tanh arcsinh arccosh arctanh "
    "relu sigmoid gelu_tanh relu_gradient sigmoid_gradient tanh_gradient gelu_tanh_gradient uniform",
    "float half",
    "for a vector",
)
SCALAR_LOOPS = _rows(
    "absolute sign power erf gelu erf_gradient gelu_gradient sin cos tan arcsin arccos arctan arctan2",
    "float half",
    "for an element",
)
ROWS = {
    **VECTOR_LOOPS,
    **SCALAR_LOOPS,
    **_rows("integer", "simple division", "for an element"),
    **_rows("logic", "bool", "for four elements"),
    **_rows("cast", "float fp8 uint8_to_half half_to_byte other", "for four elements, by kind of cast"),
    **_rows(
        "map_setup",
        "unary with_scalar binary in_place cast fp8",
        "starting an element-wise vertex of each kind",
    ),
    **_rows(
        "map_loop",
        "restart store_and_load",
        "to restart on each further region; the store and load that fusion saves",
    ),
    **_rows(
        "scaled_add",
        "setup alike half_into_float float_into_half integer",
        "to start; for a vector of each mix of types; for one integer",
    ),
    **_rows("reduce_rows", "row vector", "for each row; for each vector of it"),
    **_rows(
        "reduce_columns",
        "setup pair term",
        "to start; for each pair of vectors of results; for each term of them",
    ),
    **_rows(
        "pool",
        "setup tap vector maximum_gradient",
        "to start; for each tap; for each vector under it, or in the gradient of a maximum",
    ),
    **_rows("top_k", "piece level", "to start the heap of a piece; to sink an element by a level"),
    **_rows("lookup", "setup index pair", "to start; for each index; for each pair of elements in its row"),
    **_rows(
        "dequantize",
        "setup group vector",
        "to start a panel of quantised weights; for each group; for each vector",
    ),
    **_rows("fourier", "row term", "for each row; for each complex term"),
    **_rows("seed", "hash", "making a random seed"),
}
