"""A rank's variables: which of the notebook's it takes, and the modules that they come from."""
