"""Loss terms that are not in the paper."""

import basicsr  # noqa: F401  Loads the whole plugin first, so that no module is seen partially imported.
