"""The kinds of node, one module each."""
