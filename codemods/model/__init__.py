"""What a trace means: wraps, loaders, losses, steps and side effects."""
