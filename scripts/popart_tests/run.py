"""Run PopART's own Python tests against ipusim.popart.

    python scripts/popart_tests/run.py CHECKOUT [FILE ...]

CHECKOUT is a clone of github.com/graphcore/popart. The files default to those of expected.toml, and are named
from tests/integration. The exit status is 1 if a function fails that is not listed there, or the reverse.
"""

import argparse
import os
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

EXPECTED = Path(__file__).with_name("expected.toml")
TIMEOUT_SECONDS = 600


def outcomes(tests: Path, file: str) -> dict[str, str | None]:
    """Each function's first failure, or None. Files get a process each, because their module names clash."""
    with TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "ipusim.popart", "-m", "pytest", str(tests / "integration" / file)]
        command += [
            "--device-type=IpuModel2",
            f"--rootdir={tests}",
            f"--confcutdir={tests}",
            "-c",
            os.devnull,
        ]
        command += ["-p", "no:cacheprovider", "--tb=short", f"--junitxml={report}"]
        try:
            run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return {"(the file)": f"still running after {TIMEOUT_SECONDS} s"}
        if not report.exists():
            return {"(the file)": run.stderr.strip()}
        results: dict[str, str | None] = {}
        for case in ElementTree.parse(report).iter("testcase"):
            function = case.attrib["name"].partition("[")[0]
            if case.find("skipped") is None:
                faults = [*case.iter("failure"), *case.iter("error")]
                results[function] = results.get(function) or (faults[0].attrib["message"] if faults else None)
        return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("files", nargs="*")
    arguments = parser.parse_args()
    tests = arguments.checkout.resolve() / "tests"
    if not (tests / "integration").is_dir():
        parser.error(f"{arguments.checkout} has no tests/integration, so it is not a checkout of PopART")
    expected = tomllib.loads(EXPECTED.read_text())["files"]
    passed = total = surprises = 0
    for file in arguments.files or expected:
        results, listed = outcomes(tests, file), expected.get(file, {})
        good = sum(failure is None for failure in results.values())
        passed, total = passed + good, total + len(results)
        print(f"{file}: {good} of {len(results)}", flush=True)
        for function, failure in results.items():
            if (failure is None) == (function in listed):
                surprises += 1
                print(f"  {function}: {' '.join((failure or 'passes, but is listed').split())[:200]}")
    print(f"{passed} of {total} functions pass; {surprises} unexpected")
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
