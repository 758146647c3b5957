"""Who runs, waits or leaves."""
