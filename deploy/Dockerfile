# From the repository's root:  docker build -f deploy/Dockerfile --target control -t dpmesh:control .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0
# Ray's nodes must agree on its version, and on Python's, which vLLM's image decides.
ARG PYTHON_IMAGE=python:3.12-slim
ARG RAY_VERSION=2.61.0

FROM ${PYTHON_IMAGE} AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

# The scheduler, the shim and the operator's commands. It has no torch and no vLLM.
FROM ${PYTHON_IMAGE} AS control
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir /wheel/*.whl && useradd --uid 10001 --create-home dpmesh
USER 10001
ENTRYPOINT ["dpctl"]

FROM ${VLLM_IMAGE} AS replica
RUN --mount=from=wheel,source=/wheel,target=/wheel uv pip install --system --no-cache /wheel/*.whl
ENTRYPOINT ["dpctl"]

# KubeRay's own probes call wget.
FROM control AS ray-head
ARG RAY_VERSION
USER root
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir "ray[default]==${RAY_VERSION}"
USER 10001
ENV RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
ENTRYPOINT []

FROM replica AS ray-worker
ARG RAY_VERSION
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/* \
    && uv pip install --system --no-cache "ray[default]==${RAY_VERSION}"
ENV RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
ENTRYPOINT []
