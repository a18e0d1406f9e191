"""Make PyTorch code give the CPU's answer on Apple's MPS backend, or stop with a clear error."""
