"""Choose images, run attacks, check their output, score it and write the report."""
