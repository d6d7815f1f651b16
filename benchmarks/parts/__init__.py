"""What the benchmarks share: training, the tables, the peers and the tasks."""
