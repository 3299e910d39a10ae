# From the top of a checkout:
#   docker build -f examples/kubernetes/Dockerfile -t coda-sglang:local .
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1
FROM ${SGLANG_IMAGE}

COPY pyproject.toml setup.py README.md LICENSE /opt/coda/
COPY coda_sglang /opt/coda/coda_sglang
COPY calibration /opt/coda/calibration
COPY triton_kernels /opt/coda/triton_kernels

# Without --no-deps, pip may replace the image's own build of SGLang.
RUN pip install --no-deps /opt/coda && coda check

# The server must be the first process, or it would not get SIGTERM.
ENTRYPOINT ["python3", "-m", "sglang.launch_server"]
