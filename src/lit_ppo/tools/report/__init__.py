"""Comparing runs from their folders alone. Nothing here loads torch."""
