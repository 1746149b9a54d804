"""The `sodasr` command line."""
