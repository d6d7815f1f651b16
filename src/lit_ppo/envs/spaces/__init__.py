"""Spaces as flat dicts by path, with their action masks and their padding."""
