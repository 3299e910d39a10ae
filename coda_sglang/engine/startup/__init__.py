"""Coda's flags, the modes that it refuses or steps aside from, and the deployment's costs."""
