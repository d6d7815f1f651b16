"""The work of the `doctor`, `report` and `export` commands, and videos."""
