"""SGLang's scheduler with no server around it."""
