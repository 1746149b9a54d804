"""SODA-SR as published: the training step, WAT, the teacher and the losses."""

import basicsr  # noqa: F401  Loads the whole plugin first, so that no module is seen partially imported.
