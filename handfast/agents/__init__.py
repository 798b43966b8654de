"""This package holds the API for writing agents: the `@agent`, `@join` and `@prompt` decorators, and `Context`."""
