"""The queue, each call's life, the deadlock watch, repair, and the error that a user sees."""
