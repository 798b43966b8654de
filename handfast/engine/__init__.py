"""The engine takes facts from the log, runs handlers and writes what follows. The core makes its decisions."""
