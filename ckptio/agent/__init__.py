"""Staging buffers, and the process on each node that writes them out."""
