"""Every decision that handfast makes, as pure functions of facts and time. Nothing here does I/O.

Read these in order: `facts` (where a fact lives), `entries` (what it says), `step` (one agent's work for one event),
`transition` (what that step does next), `run` (all the steps of a run) and `join` (when a join has its inputs).
"""
