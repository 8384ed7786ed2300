"""Find the passages of a conversation that a query needs."""
