"""Runs a planned step on the model."""
