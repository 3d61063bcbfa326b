"""The paper's experiment: a sweep over methods, signals and thresholds, and its report."""
