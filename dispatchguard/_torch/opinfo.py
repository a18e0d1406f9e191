"""PyTorch's own catalogue of ops and sample inputs. Importing it takes seconds and freezes torch.backends' flags."""

from __future__ import annotations

from typing import Any

from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

ENTRIES: dict[str, Any] = {entry.full_name: entry for entry in op_db}
