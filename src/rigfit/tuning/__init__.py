"""Bench and tune."""
