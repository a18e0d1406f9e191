"""Runs PyTorch's OpInfo samples on a device, in processes that may die. See docs/probing.md."""
