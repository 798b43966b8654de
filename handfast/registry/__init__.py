"""The registry records the mesh's agents: their contracts, their owners and their subscriptions."""
