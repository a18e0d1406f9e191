import torch

odds = torch.tensor([0.5, 0.975], dtype=torch.float64).to("mps")  # Metal has no float64
print(torch.special.ndtri(odds.float()))  # and torch has no mps kernel for this op
