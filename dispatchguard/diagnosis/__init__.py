"""`dispatchguard diagnose` and `dispatchguard.compare`: where a wrong result began, and whose fault it is."""
