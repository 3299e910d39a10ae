"""Coda's Triton kernels. They need only torch and Triton."""
