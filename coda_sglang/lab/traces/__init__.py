"""Agents' sessions as counts and times: reading, writing and describing them."""
