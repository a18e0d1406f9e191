"""The guard inside `torch.compile`."""
