"""The stored form of a checkpoint (docs/format.md). Nothing here does I/O."""
