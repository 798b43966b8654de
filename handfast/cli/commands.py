"""This module lists the commands, so that `handfast --help` can describe them without importing any."""

from __future__ import annotations

from typing import NamedTuple


class Command(NamedTuple):
    module: str
    """This module of `handfast.cli` defines the command, under the command's name."""
    summary: str
    """This repeats the first paragraph of the command's docstring, without markup. A test compares the two."""


# The help lists the commands in this order.
COMMANDS = {
    "demo": Command(
        "demo", "Run five teams' agents on a server of their own, renew one customer's contract, and exit."
    ),
    "init": Command("init", "Make a new project with one agent."),
    "dev": Command(
        "dev",
        "Run a server, the console and these agents on this machine, and reload the agents when their code changes.",
    ),
    "serve": Command("serve", "Run agents, joins and flows as a service, until SIGTERM or Ctrl-C drains it."),
    "gateway": Command("gateway", "Serve the HTTP API, the web console, MCP and A2A. Every request needs a token."),
    "token": Command("gateway", "Make a named token for the gateway, and print it once. With no name, list them."),
    "mcp": Command(
        "gateway",
        "Serve MCP on standard input and output: the exposed agents as tools, and tools that read contracts and runs.",
    ),
    "publish": Command("publish", "Publish an event, after checking it against the registry, and print its run's id."),
    "tick": Command("schedules", "Run a scheduled agent or flow once, now, and print the run's id."),
    "schedules": Command(
        "schedules",
        "List the schedules, with the next tick of each, its unfinished runs and the ticks that wait for them.",
    ),
    "agents": Command("status", "List the registered agents, with their live replicas and backlogs."),
    "readers": Command(
        "status", "List the calls, reads and published models that no contract declares, and that the gate protects."
    ),
    "retire": Command(
        "status", "End an agent's subscription. Stopping it is not enough: events wait for a stopped agent."
    ),
    "runs": Command("status", "List the runs that match every filter that is given, newest first."),
    "show": Command(
        "status",
        "Draw one run: its steps, how long each took, and whom it waits for. With --json, the events' data too.",
    ),
    "watch": Command(
        "status",
        "Follow a run until no step is open: its events, and what its models are saying. "
        "With --json, an object a line.",
    ),
    "download": Command("download", "Save one of a run's attachments as a file. With no attachment named, list them."),
    "inbox": Command("decisions", "List the steps that wait for a person, oldest first, or show one in full."),
    "decide": Command("decisions", "Answer an escalation."),
    "redrive": Command(
        "decisions",
        "Reopen failed steps: one run's, or all of an agent's or a code's. Finished steps do not run again.",
    ),
    "cancel": Command("decisions", "Stop a run: its running handlers, its waiting steps and its escalations."),
    "budget": Command("decisions", "Raise a run's token budget. Then retry or redrive the steps that it stopped."),
    "usage": Command("usage", "Add up the tokens that language models have used, and their cost."),
    "audit": Command(
        "audit", "List what each step received and produced, by SHA-256, and who decided: for one run, or over a time."
    ),
    "replay": Command(
        "audit",
        "Run new code on an agent's stored inputs, and show how its outputs differ. Nothing is written to the mesh.",
    ),
    "check": Command(
        "check", "Check that these agents' contracts would break nobody. Exits with 1 if they would, or might."
    ),
    "export": Command(
        "check", "Write a snapshot for check: of the whole live mesh or, given targets, of those agents."
    ),
    "versions": Command(
        "check",
        "Show who reads and writes each version of each event type or, given one type, each version's history too.",
    ),
    "pull": Command("pull", "Write Pydantic models of event types, as their owners write them now."),
    "asyncapi": Command("gateway", "Print the whole mesh as an AsyncAPI 3 document."),
    "graph": Command("flows", "Print a flow, or the whole live mesh, as Mermaid."),
    "schema": Command("flows", "Print the JSON Schema of a flow's file, for an editor."),
    "promote": Command(
        "flows", "Have a flow's new runs take another of its versions, newer or older. With no version, list them."
    ),
    "doctor": Command(
        "admin", "Check the server and the mesh, and say how to mend what is wrong. Exits with 1 if there is a problem."
    ),
    "prune": Command("removal", "Remove, for good, each run that ended more than so long ago."),
    "erase": Command(
        "removal", "Erase a run, or a label's runs, with all that was derived from them, down to the server's disk."
    ),
    "erasures": Command("removal", "List who has erased how much, and when."),
    "admin": Command("admin", "Set up streams, generate permissions, and make and restore backups."),
}
