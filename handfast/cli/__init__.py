"""The `handfast` command. It parses, calls `Mesh` or `Service`, and prints."""
