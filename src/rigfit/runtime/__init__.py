"""Processes, health and logs."""
