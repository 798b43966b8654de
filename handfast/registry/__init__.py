"""Who exists: contracts, their owners and their subscriptions."""
