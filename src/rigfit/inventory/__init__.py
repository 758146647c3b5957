"""Gathers what planning needs, and fetches what is missing."""
