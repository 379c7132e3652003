"""The signals by which a cluster or a person preempts a job."""

import signal

PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
