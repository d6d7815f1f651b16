"""Reading what earlier releases stored, so that the rest of the source knows only the present format.

The paths that our classes had then are in `support/imports.py`, since Lightning imports some before we see the file.
"""
