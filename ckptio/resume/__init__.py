"""What a run needs to continue: modules, optimizers, loaders and random state."""
