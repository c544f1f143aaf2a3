"""Runs inside the scripts' own interpreter: Python 3.8 or later, torch 1.12 or later, and nothing else.

It records what a script does. What that means is decided by the parent, in `checks`.
"""
