"""Particles wrapped into a callable, pixels -> scores."""
