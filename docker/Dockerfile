# Two images, both run by an ordinary user. From the root of a checkout:
#
#     docker build -f docker/Dockerfile --target cpu -t distops .
#     docker build -f docker/Dockerfile --target cuda -t distops-cuda .

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 distops \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

FROM base AS wheel
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ python3-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md ./
COPY distops distops
COPY _distops_autoload _distops_autoload
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM base AS cpu
RUN --mount=type=bind,from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)[fabric,mpich]" "scikit-learn>=1.4"
WORKDIR /app
COPY launch launch
USER 1000
CMD ["distops", "run", "-n", "2", "launch/train_digits.py"]

# CUDA's libraries and NCCL come as wheels, and the host lends its driver to the container.
FROM cpu AS cuda
ARG CUDA=12
USER 0
RUN --mount=type=bind,from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)[cuda${CUDA}]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
CMD ["distops", "run", "-n", "2", "launch/train_digits.py", "--device", "cuda"]
