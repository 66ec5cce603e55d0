"""The package as users receive it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_importing_loads_no_heavy_library():
    script = "import sys, ipusim; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert not {"onnx", "matplotlib", "dask", "jinja2", "click"} & set(loaded.split())


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    def run(*arguments, **environment):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout

    untracked = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", ignore=untracked)
    run("-m", "build", "--no-isolation", "--outdir", "dist", "source", IPUSIM_QUICK_BUILD="1")
    run("-m", "pip", "install", "--no-deps", "--target", "site", *tmp_path.glob("dist/*.whl"))
    site = str(tmp_path / "site")
    assert run("-c", "import ipusim; print(ipusim.__file__)", PYTHONPATH=site).startswith(site)
    run("-m", "ipusim", "run", "example:mlp", PYTHONPATH=site)
    run("-m", "ipusim", "profile", "example:mlp", "-o", "report", PYTHONPATH=site)

    def data_files(package):
        built = {".pyc", ".so", ".c"}
        return {x.relative_to(package) for x in package.rglob("*") if x.is_file() and x.suffix not in built}

    assert data_files(tmp_path / "site/ipusim") == data_files(tmp_path / "source/ipusim")


def test_modules_that_need_onnx_load_on_first_use():
    script = "import ipusim; print(ipusim.onnx_backend.__name__, hasattr(ipusim, 'nothing'))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "ipusim.onnx_backend False\n"


@pytest.mark.parametrize("absent", ["torch", "transformers"])
def test_without_the_extra_a_hugging_face_model_says_what_to_install(absent):
    program = f"import sys; sys.modules[{absent!r}] = None; from ipusim.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "profile", "hf:."], capture_output=True, text=True
    )
    assert result.returncode == 2 and "pip install 'ipusim[hf]'" in result.stderr
