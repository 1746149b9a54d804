"""The path from a command line to BasicSR's training loop."""

import basicsr  # noqa: F401  Loads the whole plugin first, so that no module is seen partially imported.
