"""Use without a server: the engine, and batches from files."""
