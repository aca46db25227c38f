"""Finds which of a rank's variables hold its memory."""
