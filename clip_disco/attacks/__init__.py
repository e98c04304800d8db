"""Attacks, one to a file. Each sees only an oracle, which holds the clean images and keeps the result."""
