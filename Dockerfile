# Two images: `base` runs the tokenizer and the gateway and holds no torch; `generator` adds it.
# Dependencies are installed before the source is copied, so an edit rebuilds one small layer.

FROM python:3.11-slim AS base-dependencies
ENV PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore \
    PIP_CONSTRAINT=/src/constraints.txt \
    PYTHONUNBUFFERED=1 \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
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

FROM base-dependencies AS wheel
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM base-dependencies AS base
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
ENTRYPOINT ["lockstep"]

FROM generator-dependencies AS generator
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
ENTRYPOINT ["lockstep"]
