"""Run a program in which `import poptorch` gives `ipusim.poptorch`."""

import sys

from ipusim.launcher import launch

if __name__ == "__main__":
    sys.exit(launch("ipusim.poptorch", sys.argv[1:]))
