"""Releases over SSH."""
