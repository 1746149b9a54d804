"""The degradation model, its estimation and its inversion."""
