"""The dispatch mode behind `guard()`."""
