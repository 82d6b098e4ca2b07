"""The two models, their results and summaries."""
