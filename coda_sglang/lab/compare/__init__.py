"""`coda compare`: a server under a stock policy and under Coda, measured and simulated."""
