"""Imported once by a fork server, so that each run it forks starts in a second, not in thirty."""

import logging
import os
import warnings

# Runs are spread over processes, and their tensors are too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"
# SGLang warns about each GPU feature that this machine lacks, none of which is used here.
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)

import sglang.srt.models.registry  # noqa: E402, F401

import coda_sglang.engine.sim.embedded  # noqa: E402, F401
