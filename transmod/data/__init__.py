"""Panels, formulas and designs: everything that reads the caller's frame."""
