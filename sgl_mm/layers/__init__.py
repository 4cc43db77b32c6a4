"""Building blocks of models: plain modules over a backend's ops."""
