"""Builds a step from events, in the same way for live runs, dry runs and imported profiles."""
