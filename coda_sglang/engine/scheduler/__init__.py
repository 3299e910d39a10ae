"""Coda inside one of SGLang's schedulers. Start reading at `worker.py`."""
