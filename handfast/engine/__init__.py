"""Carries out the core's decisions. A `Worker` takes facts from the log, and the `Runner` adds each step's next one."""
