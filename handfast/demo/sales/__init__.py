"""Sales turns a renewal request into a proposal."""
