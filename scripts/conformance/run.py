"""Run PopART's or PopTorch's own Python tests against our facade.

    python scripts/conformance/run.py (popart | poptorch) CHECKOUT [FILE ...]

CHECKOUT is a clone of that project from github.com/graphcore. The files default to those of popart.toml or
poptorch.toml, and are named as they are there. A function passes if some of its cases run and none fails. The
exit status is 1 if a function does not pass and is not listed there, or the reverse.
"""

import argparse
import os
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from xml.etree import ElementTree

TIMEOUT_SECONDS = 1800
SKIPPED = "skipped"


class Suite(NamedTuple):
    folder: str  # of its files, in the checkout
    flags: tuple[str, ...] = ()


SUITES = {"popart": Suite("tests/integration", ("--device-type=IpuModel2",)), "poptorch": Suite("tests")}


def outcomes(project: str, checkout: Path, file: str) -> dict[str, str | None]:
    """Why each function does not pass, or None. Files get a process each, as their module names clash."""
    suite, tests = SUITES[project], checkout / "tests"
    with TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [
            sys.executable,
            "-m",
            f"ipusim.{project}",
            "-m",
            "pytest",
            str(checkout / suite.folder / file),
        ]
        command += [*suite.flags, f"--rootdir={tests}", f"--confcutdir={tests}", "-c", os.devnull]
        command += ["-p", "no:cacheprovider", "--tb=short", f"--junitxml={report}"]
        try:
            run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return {"(the file)": f"still running after {TIMEOUT_SECONDS} s"}
        return by_function(report) if report.exists() else {"(the file)": run.stderr.strip() or "no report"}


def by_function(report: Path) -> dict[str, str | None]:
    cases = defaultdict(list)
    for case in ElementTree.parse(report).iter("testcase"):
        cases[case.attrib["name"].partition("[")[0]].append(case)
    return {function: first_failure(each) for function, each in cases.items()}


def first_failure(cases: list[ElementTree.Element]) -> str | None:
    for case in cases:
        for fault in (*case.iter("failure"), *case.iter("error")):
            return fault.attrib["message"] or "failed"
    return SKIPPED if all(case.find("skipped") is not None for case in cases) else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("project", choices=SUITES)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("files", nargs="*")
    arguments = parser.parse_args()
    project, checkout = arguments.project, arguments.checkout.resolve()
    if not (checkout / SUITES[project].folder).is_dir():
        parser.error(
            f"{arguments.checkout} has no {SUITES[project].folder}, so it is no checkout of {project}"
        )
    expected = tomllib.loads(Path(__file__).with_name(f"{project}.toml").read_text())["files"]
    passed = total = surprises = 0
    for file in arguments.files or expected:
        results, listed = outcomes(project, checkout, file), expected.get(file, {})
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
