"""Tool calls: what a request offers, the grammar that enforces it, and reading calls out of a reply."""
