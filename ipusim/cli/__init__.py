"""The `ipusim` command."""

import gc


def main() -> None:
    """The entry point of a process. What imports make lives as long as it does, so the collector skips it."""
    gc.disable()
    from ipusim.cli.app import run

    try:
        run(when_ready=_collect_only_what_follows)
    finally:
        gc.freeze()  # or Python would walk every object again as it exits


def _collect_only_what_follows() -> None:
    gc.freeze()
    gc.enable()
