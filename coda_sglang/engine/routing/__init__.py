"""The router in SGLang's data-parallel controller, and the workers' reports to it."""
