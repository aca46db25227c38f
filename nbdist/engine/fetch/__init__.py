"""A rank's side of `fetch` and `who`."""
