"""Tests of hypotheses, resampling and derived quantities."""
