"""Searches over set-ups and chips."""
