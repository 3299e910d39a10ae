"""Agents' sessions as counts and times: reading, recording and describing them."""
