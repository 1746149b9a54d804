"""Faster implementations that give a network's own output."""
