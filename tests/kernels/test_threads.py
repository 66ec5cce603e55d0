import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from ipusim.errors import Error
from ipusim.kernels import scaled_add_to
from ipusim.kernels.linear import bind_conv
from ipusim.kernels.numerics import Numerics
from ipusim.kernels.threads import cores
from ipusim.kernels.window import Window


def convolve_constants(value):
    """Uses the pool and every kind of scratch memory."""
    x, w = np.full((1, 1, 32, 3000), value, np.float16), np.ones((1, 16, 32, 3), np.float16)
    out = np.empty((1, 1, 16, 3000), np.float16)
    launch = bind_conv(out, x, w, Window((3,), (1,), (1,), (1,), (1,)), Numerics())
    with cores():
        for _ in range(10):
            launch(0)
            assert (out[..., 1:-1] == 96 * value).all() and (out[..., [0, -1]] == 64 * value).all()


def test_python_threads_do_not_disturb_each_other(settings):
    settings(threads=3)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(convolve_constants, range(8)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_process_forked_after_the_threads_started(settings):
    settings(threads=3)
    convolve_constants(1)
    child = multiprocessing.get_context("fork").Process(target=convolve_constants, args=[2], daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_blas_gets_its_threads_back_when_the_last_holder_leaves():
    def blas_threads():
        return [library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"]]

    with threadpool_limits(2):
        before = blas_threads()
        with cores():
            with cores():
                pass
            assert blas_threads() == [1] * len(before)
        assert blas_threads() == before


@pytest.mark.parametrize(
    ("name", "value"), [("THREADS", "0"), ("THREADS", "many"), ("THREADS", "9999"), ("ISA", "mmx")]
)
def test_a_bad_setting_is_refused(name, value):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Error, match=f"IPUSIM_{name}"):
        patch.setenv(f"IPUSIM_{name}", value)
        scaled_add_to(np.ones(1), np.ones(1), 1.0)
