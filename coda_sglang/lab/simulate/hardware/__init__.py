"""The simulated worker's sizes and timings, as plain values. It imports no SGLang."""
