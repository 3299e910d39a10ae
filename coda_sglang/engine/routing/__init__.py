"""The router in SGLang's data-parallel controller, and what workers tell it."""
