"""The rules and remedies over ATen graphs: `torch.compile`, and exported programs.

`compile/integration.py` loads with the guard, so it and this file must stay light.
"""
