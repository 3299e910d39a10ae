"""How a decode step's attention is grouped."""
