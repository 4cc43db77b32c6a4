"""Items: the pieces of media that are encoded and cached one by one."""
