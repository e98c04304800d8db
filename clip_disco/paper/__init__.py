"""The paper's experiments, each from training to its table."""
