# Three images: `base` runs the tokenizer and the gateway and holds no torch; `generator` adds it;
# `generator-gpu` has its CUDA build, and what Triton needs.
# Dependencies are installed before the source is copied, so an edit rebuilds one small layer.

FROM python:3.11-slim AS base-dependencies
ENV PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore \
    PIP_CONSTRAINT=/src/constraints.txt \
    PYTHONUNBUFFERED=1 \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    LOCKSTEP_HOST=0.0.0.0
# A new named volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home lockstep && install -d -o lockstep /cache
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
open('base.txt', 'w').write('\n'.join(project['dependencies'])); \
open('generator.txt', 'w').write('\n'.join(project['optional-dependencies']['generator']))" \
 && pip install --requirement base.txt

FROM base-dependencies AS generator-dependencies
# The default build of torch for Linux brings gigabytes of CUDA libraries.
ARG TORCH_INDEX_URL
RUN pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL" --no-deps} torch \
 && pip install --requirement generator.txt

FROM base-dependencies AS gpu-dependencies
# Triton compiles C against Python's headers, which this base image has, when it first runs.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
 && rm -r /var/lib/apt/lists/* \
 && test -f "$(python -c "import sysconfig; print(sysconfig.get_path('include'))")/Python.h"
# On Linux, torch's default build brings CUDA's libraries and Triton.
RUN pip install --requirement generator.txt && python -c "import triton"

FROM base-dependencies AS wheel
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM base-dependencies AS base
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
ENTRYPOINT ["lockstep"]

FROM gpu-dependencies AS generator-gpu
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
ENTRYPOINT ["lockstep"]

FROM generator-dependencies AS generator
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
ENTRYPOINT ["lockstep"]
