"""Arrays in .npz files, and in the terminal."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ipusim.cli.terminal import print_table
from ipusim.dtypes import DOUBLE, FLOAT, Array, describe, is_float
from ipusim.errors import Error
from ipusim.files import replacing


def load_arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"cannot read {path} as an .npz file of plain, unpickled arrays: {error}") from None


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Not np.savez, which takes a tensor named `file` for its own argument. The format lacks FP8."""
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                foreign = is_float(array.dtype) and not issubclass(array.dtype.type, np.floating)
                np.lib.format.write_array(file, array.astype(FLOAT) if foreign else array)


def print_arrays(arrays: Mapping[str, Array]) -> None:
    rows = []
    for name, array in arrays.items():
        with np.errstate(all="ignore"):
            figures = (array.min(), array.mean(dtype=DOUBLE), array.max()) if array.size else ()
        rows.append([name, describe(array.dtype, array.shape), *(f"{float(x):.6g}" for x in figures)])
    print_table(["output", "type", ">min", ">mean", ">max"], rows)
