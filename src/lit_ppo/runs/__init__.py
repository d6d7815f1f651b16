"""What Lightning runs around the algorithm. Only this package may use another library's private names."""
