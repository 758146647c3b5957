"""Rigs that several test folders share."""
