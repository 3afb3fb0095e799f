"""Turns profiler events into a trace."""
