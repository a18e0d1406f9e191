"""The kernel hooks behind `enable()` and the variable."""
