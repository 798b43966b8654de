"""Legal rates the risk in the clauses that a customer asks for."""
