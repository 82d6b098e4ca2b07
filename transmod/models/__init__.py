"""The public classes, which alone know statsmodels' base classes."""
