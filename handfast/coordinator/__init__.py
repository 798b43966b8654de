"""Runs and their status, joins, and the two ways to use a mesh: `Mesh` publishes and reads, `Service` hosts agents."""
