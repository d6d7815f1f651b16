"""What only makes training faster. None of it holds any of the algorithm, so a first reading can skip it."""
