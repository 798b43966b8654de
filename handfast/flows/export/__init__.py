"""Writes flows in other formats."""
