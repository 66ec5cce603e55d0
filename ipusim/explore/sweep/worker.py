"""What a Dask worker does with a point.

The options come pickled, since they may hold an optimiser whose class only the parcel's scripts define.
"""

import pickle
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from ipusim.errors import Error
from ipusim.explore.sweep.parcel import Parcel
from ipusim.explore.sweep.point import Result, compiler, evaluate


def evaluate_sent(parcel: Parcel, options: bytes, expected_compiler: str) -> Result:
    for script in parcel.scripts:
        script.load()
    if compiler() != expected_compiler:
        raise Error(f"a worker has {compiler()}")
    return evaluate(parcel, pickle.loads(options))


def evaluate_apart(parcel: Parcel, options: bytes, expected_compiler: str) -> Result:
    """In a new process. What a script registers cannot be undone, and the worker goes on to other sweeps."""
    with TemporaryDirectory(prefix="ipusim-") as folder:
        (letter := Path(folder, "point")).write_bytes(pickle.dumps((parcel, options, expected_compiler)))
        if status := subprocess.call([sys.executable, "-m", __name__, letter]):
            return Result.failure(f"the point's process died (status {status}); it may need more memory")
        answer: Result | Error = pickle.loads(letter.read_bytes())
    if isinstance(answer, Error):
        raise answer
    return answer


def _answer(letter: Path) -> None:
    try:
        letter.write_bytes(pickle.dumps(evaluate_sent(*pickle.loads(letter.read_bytes()))))
    except Error as error:
        letter.write_bytes(pickle.dumps(error))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
