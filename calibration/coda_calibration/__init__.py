"""The paper's Appendix A: measures a deployment, fits its costs, and validates the fits."""
