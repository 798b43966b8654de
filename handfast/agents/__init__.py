"""Agents: the decorator, the context that a handler gets, and the runner that takes a step to its outcome."""
