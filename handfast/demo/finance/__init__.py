"""Finance decides what discount a proposal gets."""
