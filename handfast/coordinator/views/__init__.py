"""Read models of agents, runs and event types, which the command line and the gateway show."""
