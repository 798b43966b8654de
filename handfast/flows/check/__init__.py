"""This package checks a flow's structure and types, and compiles a valid flow into a contract."""
