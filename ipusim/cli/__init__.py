"""The `ipusim` command."""

import gc


def main() -> None:
    """The entry point of a process. What imports make lives as long as it does, so the collector skips it."""
    gc.disable()  # until the command has been imported
    from ipusim.cli.app import run

    try:
        run()
    finally:
        gc.freeze()  # or Python would walk every object again as it exits
