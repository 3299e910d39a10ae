"""Coda in SGLang's HTTP and tokenizer process."""
