"""Sets thresholds from ordinary runs."""
