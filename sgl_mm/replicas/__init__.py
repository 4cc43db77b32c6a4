"""Replicas of the whole server behind one port, on Ray Serve."""
