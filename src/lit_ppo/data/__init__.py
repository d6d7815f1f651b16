"""From envs to minibatches: roller, collector, targets, dataset, datamodule."""
