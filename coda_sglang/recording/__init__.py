"""Records a server's traffic as a round CSV, for --coda-record."""
