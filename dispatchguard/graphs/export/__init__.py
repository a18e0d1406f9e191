"""`audit` and `rewrite`, over exported programs."""
