"""Declared changes between event versions, and what they do to an event's JSON and to its schema."""
