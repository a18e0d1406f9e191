"""What to do about a call: the rule model, its loader, and `decide`."""
