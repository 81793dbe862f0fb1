"""What every attack shares: goals, budgets, randomness, the search, the verifier and the result."""
