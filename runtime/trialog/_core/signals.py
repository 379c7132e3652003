"""The signals by which a cluster or a person asks a job to give way."""

import signal

PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
