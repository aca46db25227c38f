"""The training state on a rank: models, their wrappers and their optimizers."""
