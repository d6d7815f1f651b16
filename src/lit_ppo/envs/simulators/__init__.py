"""Batched simulators, each behind a small adapter that makes it a Gymnasium vector env."""
