"""The ops that models are written in, and their implementations."""
