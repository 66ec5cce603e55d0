#!/bin/sh
# Checks of the C++ that an ordinary build does not make. They leave the checkout as it is.
#
#   csrc/check.sh sanitize   runs the kernel tests under AddressSanitizer and UBSan (needs GCC on Linux)
#   csrc/check.sh aarch64    compiles every source for aarch64 (needs aarch64-linux-gnu-g++)
#
# PYTHON names an interpreter that has the build requirements and pytest.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

case ${1:-} in
sanitize)
    mkdir "$work/tests"
    cp -r csrc ipusim pyproject.toml setup.py README.md "$work"
    cp -r tests/kernels "$work/tests"
    cd "$work"
    flags="-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    IPUSIM_QUICK_BUILD=1 CXXFLAGS=$flags LDFLAGS=$flags "$python" setup.py --quiet build_ext --inplace --force
    # Python is not instrumented, so the runtimes are loaded first. It also never frees everything.
    LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
        ASAN_OPTIONS=detect_leaks=0 "$python" -m pytest --quiet --capture=sys tests/kernels
    ;;
aarch64)
    for source in csrc/*.cpp csrc/isa/steps.cpp; do
        # The bindings need the target's Python headers, and hold nothing specific to a CPU.
        [ "$source" = csrc/module.cpp ] && continue
        aarch64-linux-gnu-g++ -std=c++17 -O2 -Wall -Werror -DIPUSIM_ISA=portable -c "$source" -o "$work/unit.o"
    done
    ;;
*)
    echo "usage: $0 sanitize|aarch64" >&2
    exit 2
    ;;
esac
