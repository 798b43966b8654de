"""This package writes flows in other formats."""
