"""Links, chain algebra and the recursions. Arrays only."""
