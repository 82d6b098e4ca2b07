"""Tests and resampling, for any fit."""
