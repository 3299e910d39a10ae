"""Imported once by a fork server, so that each run it forks starts in a second, not in thirty."""

import logging
import os
import signal
import sys
import warnings
from pickle import UnpicklingError
from typing import Any


def _report_unless_interrupted(kind: type[BaseException], *error: Any) -> None:
    """Hides the traceback of a child whose parent was interrupted while sending it a run."""
    if not issubclass(kind, (EOFError, UnpicklingError)):
        sys.__excepthook__(kind, *error)


sys.excepthook = _report_unless_interrupted
# Ctrl-C reaches the whole process group. Children exit silently, and the parent reports it.
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.environ |= {"SGLANG_PLATFORM": "coda_cpu", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Runs are spread over processes, and their tensors are too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"
# SGLang warns about each GPU feature that this machine lacks, none of which is used here.
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)

import coda_sglang.lab.simulate.run  # noqa: E402, F401
