"""Typed settings: training recipes, attack plans and inspection options. Imports no torch."""
