"""The CPU fallback."""
