"""The records that flow from the envs to the loss, the base classes of plug-ins, and the spaces."""
