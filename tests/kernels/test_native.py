import shutil
import subprocess
import sys

import pytest

from ipusim.kernels import _native


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("objdump"), reason="needs GNU binutils")
@pytest.mark.skipif("avx2" not in _native.isa_names(), reason="there is only the portable build")
def test_wide_instructions_stay_in_functions_of_their_own_unit():
    """The linker may give a shared function that was compiled for AVX to a portable caller."""
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", _native.__file__], text=True)
    wide = [function.partition("\n")[0] for function in listing.split("\n\n") if "%ymm" in function]
    if not any("_GLOBAL__N_" in name for name in wide):
        pytest.skip("the module was stripped of its symbols")
    assert [name for name in wide if "_GLOBAL__N_" not in name] == []  # the mangling of an unnamed namespace
