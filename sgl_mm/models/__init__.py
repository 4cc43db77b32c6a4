"""A folder per family, with the towers and decoders that they share."""
