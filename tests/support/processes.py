"""Commands as a terminal starts them."""

import os
import signal
import subprocess
from contextlib import contextmanager


@contextmanager
def foreground(arguments, **options):
    """A process that leads its own group and hears Ctrl-C. A failing test does not wait for it."""
    with subprocess.Popen(
        arguments,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background jobs ignore SIGINT, and so would their children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
