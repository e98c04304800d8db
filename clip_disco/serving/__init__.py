"""Answer about images: from the command line, and over HTTP."""
