"""What models are made of: states, samples, responses and the layout of their parameters."""
