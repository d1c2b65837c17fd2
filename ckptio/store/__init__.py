"""Checkpoints in a backend: writers, the reader, commits, the catalog and retention."""
