"""Summaries, and their text, HTML, LaTeX and CSV."""
