"""One job of a sweep. Its arguments come in the environment, where other users cannot read them."""

import json
import os
import sys

from optracker.cli import main
from optracker.integrations import signal_watch
from optracker.integrations.scripts.sweep import JOB_VARIABLE

if __name__ == "__main__":
    # A signal to the whole process group reaches this job directly, and again through the sweep.
    signal_watch.echo_window_s = 1.0
    sys.argv[1:] = json.loads(os.environ.pop(JOB_VARIABLE))
    sys.exit(main())
