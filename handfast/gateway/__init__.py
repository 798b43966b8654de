"""The HTTP way in. It keeps no state, and calls the same `Mesh` as the command line."""
