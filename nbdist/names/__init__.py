"""Which value a name has: what a cell reads, what changed, and what each rank has."""
