import pytest

from ipusim.kernels import _native, threads


@pytest.fixture(autouse=True)
def default_settings():
    """Starts each test with the pool on, and leaves no override behind."""
    threads.configure()
    yield
    threads.configure()


@pytest.fixture
def settings():
    """Sets IPUSIM_ISA and IPUSIM_THREADS for the rest of a test."""
    with pytest.MonkeyPatch.context() as patch:

        def change(**values):
            for name, value in values.items():
                patch.setenv(f"IPUSIM_{name.upper()}", str(value))
            threads.configure()

        yield change


@pytest.fixture(params=_native.isa_names())
def isa(request, settings):
    settings(isa=request.param)
