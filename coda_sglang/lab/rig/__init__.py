"""Runs a server's real scheduler and model one operation at a time, for `coda calibrate`."""
