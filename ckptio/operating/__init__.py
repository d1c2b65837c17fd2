"""Steering a run from outside, also while its job runs: follow, annotate, roll back, remove. No torch."""
