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

odds = torch.tensor([0.5, 0.975], device="mps")
print("missing kernel:", torch.special.ndtri(odds))
print("float64:", (odds.double() + 1e-12)[0].item())
