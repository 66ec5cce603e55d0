"""Run points on a Dask cluster. Nothing but the scheduler's address is shared with it.

The client reads target and plan files. It sends the model without its weights, or an `hf:` model's config,
and the files of `--load`, whose imports must be installed on the workers. A worker process profiles one point
at a time, so threads gain nothing.
"""

from __future__ import annotations

import warnings
from collections.abc import Generator, Mapping
from concurrent.futures import CancelledError
from typing import Any

from ipusim.compiler.options import Options
from ipusim.errors import Error
from ipusim.explore.sweep.grid import Point
from ipusim.explore.sweep.parcel import Parcel
from ipusim.explore.sweep.point import Result, compiler
from ipusim.explore.sweep.worker import evaluate_apart, evaluate_sent

CONNECT_SECONDS = 5


def run_on_cluster(
    parcel: Parcel, tasks: Mapping[Point, Options], address: str
) -> Generator[dict[Point, Result], None, None]:
    """As `run_locally`. The scheduler gives the points of a worker that dies to the others."""
    dask = _dask()
    with _connect(address) as client:
        yield {}
        if not client.nthreads():
            warnings.warn(f"the cluster at {address} has no workers yet; waiting for one", stacklevel=1)
        # A task and not scattered data, which would be lost with the worker that held it.
        model, ours = client.submit(_same, parcel, pure=False), compiler()
        work = evaluate_apart if parcel.scripts else evaluate_sent
        pickled = {point: dask.protocol.pickle.dumps(options) for point, options in tasks.items()}
        points = {client.submit(work, model, pickled[point], ours, pure=False): point for point in tasks}
        for batch in dask.as_completed(points, loop=client.loop).batches():
            results, fault = {}, None
            for future in batch:
                try:
                    results[points[future]] = future.result()
                except dask.KilledWorker:
                    results[points[future]] = Result.failure(
                        "every worker that took this point died; it may need more memory"
                    )
                except (CancelledError, OSError):
                    fault = f"lost the Dask scheduler at {address}; the same command resumes the sweep"
                except Exception as error:
                    fault = (
                        f"the cluster at {address} cannot run the sweep, and needs {ours} on its scheduler "
                        f"and every worker: {str(error).strip().splitlines()[0]}"
                    )
            yield results
            if fault:
                raise Error(fault)


def _dask() -> Any:
    try:
        import distributed
    except ImportError:
        raise Error("a sweep on a cluster needs the `dask` extra: pip install 'ipusim[dask]'") from None
    return distributed


def _connect(address: str) -> Any:
    try:
        _dask().comm.get_address_host_port(address)  # a client given a malformed one takes 10 s to close
        return _dask().Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except OSError:
        raise Error(
            f"no Dask scheduler answers at {address} within {CONNECT_SECONDS} s; "
            "`dask scheduler` starts one and prints its address"
        ) from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"cannot use the scheduler {address!r} (such as tcp://HOST:8786): {error}") from None


def _same(parcel: Parcel) -> Parcel:
    return parcel
