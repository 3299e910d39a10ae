"""SGLang's real scheduler in the calling process, with no model behind it."""
