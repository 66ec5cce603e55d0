"""Run a program in which `import popart` gives `ipusim.popart`."""

import sys

from ipusim.launcher import launch

if __name__ == "__main__":
    sys.exit(launch("ipusim.popart", sys.argv[1:]))
