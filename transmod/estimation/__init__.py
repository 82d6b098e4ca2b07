"""Likelihoods of coefficients, their maximisation and random-effect integration. Arrays only."""
