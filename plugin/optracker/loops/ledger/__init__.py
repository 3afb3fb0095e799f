"""Who spends the time of the plain steps.

A thread samples the training thread's stack. The stack names the owner of that moment, and the
tracked steps tell which of the user's lines run operators. The ledger adds the samples up, into
what every step spends and what comes now and then.
"""
