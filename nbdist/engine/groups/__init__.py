"""A rank's process groups, and their repair."""
