"""Importing the Chrome traces that the PyTorch profiler exports."""

from optracker.capture.chrome.assemble import Imported, read_chrome_trace
from optracker.capture.chrome.census import check_chrome_trace
from optracker.capture.chrome.ranks import read_ranks

__all__ = ["Imported", "check_chrome_trace", "read_chrome_trace", "read_ranks"]
