"""The update rules: mathematics only."""
