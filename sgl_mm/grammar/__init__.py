"""Structured output: which tokens a grammar allows, worked out in a process of its own."""
