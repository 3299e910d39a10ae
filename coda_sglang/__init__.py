"""Coda for SGLang. Every module is internal; docs/configuration.md lists the public surface."""
