"""What differs with the model and with SGLang's modes."""
