"""Finding, decoding and encoding image and video files."""
