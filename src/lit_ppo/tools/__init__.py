"""The work of the `doctor`, `sweep`, `tune`, `report` and `export` commands, videos, and recorded datasets."""
