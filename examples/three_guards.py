"""Plain Mac code that needs each of the three guards.

dispatchguard run --simulate examples/three_guards.py
"""

import torch

nothing = torch.empty(0, dtype=torch.int32, device="mps")
print("empty:", ~nothing)

try:
    torch.ones(2**31 + 5, dtype=torch.int8, device="mps")
except RuntimeError as error:
    print("oversize:", error)

rotation = torch.tensor([[0.0, -1.0], [1.0, 0.0]], device="mps")
print("missing kernel:", torch.linalg.eigvals(rotation))
print("float64:", (rotation.double() + 1e-12)[0].tolist())
