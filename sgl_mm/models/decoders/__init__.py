"""Decoders that families share."""
