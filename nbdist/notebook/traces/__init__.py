"""`--trace` in the notebook: the ranks' traces side by side, a verdict, and how they are shown."""
