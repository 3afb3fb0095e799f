"""Jobs with one planted mistake each, beside their mended twins.

scripts/ holds tuned training scripts. pairs.py edits each pair out of one of them, running.py
traces or times a script, score.py checks the findings, and timing.py is the GPU check's part.
"""
