"""Show the results of a plan: in the terminal, as JSON and CSV, and as one HTML page."""
