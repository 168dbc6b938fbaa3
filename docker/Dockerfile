# docker build -f docker/Dockerfile -t bedwatch .                    every stage, with Spark and its jars
# docker build -f docker/Dockerfile -t bedwatch:gpu --target gpu .   a Ray node with CUDA, and no Java or Spark

FROM python:3.14-slim-trixie AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 procps \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 bedwatch
# Without this file in HOME, a Ray head requests three cloud metadata addresses. Without the empty URL, it posts a report.
COPY conf/ray/ray_bootstrap_config.yaml /home/bedwatch/
ENV PATH=/opt/bedwatch/bin:$PATH \
    HOME=/home/bedwatch \
    NUMBA_CACHE_DIR=/tmp/numba \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=
WORKDIR /home/bedwatch
CMD ["bedwatch", "--help"]

FROM base AS gpu
RUN --mount=type=bind,target=/source HOME=/root /source/docker/install /opt/bedwatch gpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

FROM base AS cpu
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-25-jre-headless \
    && rm -rf /var/lib/apt/lists/*
# PyTorch without CUDA is 6 GB smaller.
RUN --mount=type=bind,target=/source HOME=/root UV_TORCH_BACKEND=cpu /source/docker/install /opt/bedwatch cpu
USER 10001
