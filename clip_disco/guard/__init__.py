"""Limit the answers about one image and its near-duplicates. docs/guard.md describes it."""
