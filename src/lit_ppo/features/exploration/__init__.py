"""Exploration bonuses: visit counts, and random network distillation."""
