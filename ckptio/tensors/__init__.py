"""Torch objects as named regions: plans, device copies and ranks."""
