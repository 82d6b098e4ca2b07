"""Plots of fits. matplotlib is imported on first use."""
