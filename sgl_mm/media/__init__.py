"""From a URL to bytes, and from bytes to pixels, within limits."""
