"""Remedies that keep a call on the device."""
