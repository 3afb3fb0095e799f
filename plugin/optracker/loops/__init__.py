"""Following a live training loop.

A source turns Lightning's hooks, or torch's, into events: a fetch began, a batch arrived, the
weights were updated, validation began, an epoch ended. One follower consumes them. It times the
plain steps and the loader, and tracks the chosen steps.
"""
