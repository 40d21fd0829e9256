"""Measuring the dispatcher beside each backend and the peer libraries, answers checked first."""
