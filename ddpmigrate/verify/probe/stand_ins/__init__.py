"""Replacements for what a laptop lacks: apex, data, weights, loggers and the time for a large model."""
