"""Holding a running job between two training steps, so that other calls can look at it."""
