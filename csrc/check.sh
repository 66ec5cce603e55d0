#!/bin/sh
# Checks of the C++ that an ordinary build does not make. They leave the checkout as it is.
#
#   csrc/check.sh sanitize   tests the kernels and engines under AddressSanitizer and UBSan (needs GCC on Linux)
#   csrc/check.sh aarch64    compiles every source for aarch64 (needs aarch64-linux-gnu-g++)
#   csrc/check.sh qemu       builds for aarch64 and runs the same tests there (also needs qemu-aarch64)
#
# PYTHON names an interpreter that has the build and test requirements; for qemu, one for aarch64.
# Further arguments go to pytest, in place of those tests.
#
# To get such an interpreter, and the tools:
#   apt-get install g++-aarch64-linux-gnu qemu-user
#   micromamba create -p ~/arm --platform linux-aarch64 -c conda-forge python=3.11
#   pip install --target ~/arm/lib/python3.11/site-packages --python-version 3.11 --only-binary :all: --upgrade \
#       --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
#       setuptools pybind11 Cython jinja2 ml_dtypes msgspec numpy onnx rich threadpoolctl tomli-w hypothesis pytest
#   PYTHON=~/arm/bin/python csrc/check.sh qemu
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mode=${1:-}
[ $# -gt 1 ] && shift || set -- tests/kernels tests/engine

enter_copy() {
    cp -r csrc ipusim tests pyproject.toml setup.py README.md "$work"
    cd "$work"
}

case $mode in
sanitize)
    enter_copy
    flags="-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    IPUSIM_QUICK_BUILD=1 CXXFLAGS=$flags LDFLAGS=$flags "$python" setup.py --quiet build_ext --inplace --force
    # Python is not instrumented, so the runtimes are loaded first. It also never frees everything.
    LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
        ASAN_OPTIONS=detect_leaks=0 "$python" -m pytest --quiet --capture=sys "$@"
    ;;
aarch64)
    for source in csrc/*.cpp csrc/isa/steps.cpp; do
        # The bindings need the target's Python headers, and hold nothing specific to a CPU.
        case $source in csrc/module*) continue ;; esac
        aarch64-linux-gnu-g++ -std=c++17 -O2 -Wall -Werror -DIPUSIM_ISA=portable -c "$source" -o "$work/unit.o"
    done
    ;;
qemu)
    enter_copy
    export QEMU_LD_PREFIX="${QEMU_LD_PREFIX:-/usr/aarch64-linux-gnu}"
    export G_SLICE=always-malloc  # with older GLibs, qemu can hang when a process with threads forks
    cc=aarch64-linux-gnu-gcc cxx=aarch64-linux-gnu-g++
    CC=$cc CXX=$cxx LDSHARED="$cc -shared" LDCXXSHARED="$cxx -shared" \
        qemu-aarch64 "$python" setup.py --quiet build_ext --inplace --force
    # qemu 7.2 itself aborts when the child of any process with threads starts a thread.
    qemu-aarch64 "$python" -m pytest --quiet -k "not forked_after_the_threads" "$@"
    ;;
*)
    echo "usage: $0 sanitize|aarch64|qemu [pytest's arguments]" >&2
    exit 2
    ;;
esac
