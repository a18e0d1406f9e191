"""What is done in place of a call that the device must not see."""
