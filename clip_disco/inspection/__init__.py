"""What a trained set costs, how accurate its particles are, and how much they differ."""
