"""Objectives, the SVGD update, and one Accelerate loop for every kind of particle."""
