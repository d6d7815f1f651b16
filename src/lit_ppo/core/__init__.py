"""The records that flow from the envs to the loss, the seams for plug-ins, and the spaces."""
