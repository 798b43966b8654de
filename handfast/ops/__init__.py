"""Tools for whoever operates a mesh: replay, backup, prune, doctor and permissions."""
