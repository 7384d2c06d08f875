"""What the training loop touches: parameters, inputs, outputs and random state."""
