"""The renewal mesh: one folder for each team. No team imports another; each has its own models of the events."""
