"""Training code that all tasks share: options, hyperparameters, batches and the epoch loop."""
