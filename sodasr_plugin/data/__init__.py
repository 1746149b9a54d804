"""Training data: the image cache, camera groups and datasets."""
