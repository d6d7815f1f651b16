"""Errors, imports, seeding, collectives and running moments."""
