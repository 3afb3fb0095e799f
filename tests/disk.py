"""Telling whether anything in a folder has changed."""

import os
import stat


def snapshot(folder="."):
    """Every path below the folder, with its kind, permissions, time and content."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders + files):
            status = os.lstat(path)
            content = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
            if stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[path] = status.st_mode, status.st_mtime_ns, content
    return found
