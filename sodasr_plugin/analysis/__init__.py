"""Measuring a network on the target domain without ground truth, and planning its adaptation."""
