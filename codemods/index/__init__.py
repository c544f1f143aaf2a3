"""Follows an entry script through calls, attributes, containers and files, without running it."""
