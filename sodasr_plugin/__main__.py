"""`python -m sodasr_plugin`, the form that `torchrun -m` can start."""

import sys

from sodasr_plugin.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
