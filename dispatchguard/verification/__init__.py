"""Comparison with the CPU, and the rules that follow from it. `verify` and the probe share all of this."""
