"""A flow's file: its source text, the document that it parses into, and the graph of its nodes."""
