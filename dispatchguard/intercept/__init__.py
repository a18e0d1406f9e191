"""The two ways of meeting an eager call, a dispatch mode and kernel hooks, and the engine that both feed."""
