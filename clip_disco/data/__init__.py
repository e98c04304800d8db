"""Any source -> images, labels and a class list."""
