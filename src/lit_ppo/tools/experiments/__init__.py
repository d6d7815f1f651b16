"""Many runs of `fit`: the work of `sweep` and `tune`."""
