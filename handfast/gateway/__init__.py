"""The gateway is the mesh's HTTP API. It keeps no state, and calls the same `Mesh` as the command line."""
