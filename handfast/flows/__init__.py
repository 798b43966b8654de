"""Flows: a route through agents and other nodes, as a versioned document. From outside, a flow is an agent."""
