"""Coda's decisions in plain Python, with no SGLang, clock or I/O."""
