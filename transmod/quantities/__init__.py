"""What any fit implies: probabilities, times, effects, predictions and simulated data."""
