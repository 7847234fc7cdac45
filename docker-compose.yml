# The three services of `lockstep serve`, a container each. See docs/deployment.md.
name: lockstep

x-service: &service
  init: true
  restart: unless-stopped
  stop_grace_period: 20s # Over --drain-seconds.

# A variable with no value is passed through from your shell, if it is set.
x-access: &access
  LOCKSTEP_API_KEY:

x-model: &model
  <<: *access
  LOCKSTEP_MODEL: HuggingFaceTB/SmolLM2-1.7B-Instruct
  HF_TOKEN:

x-health: &health
  interval: 10s
  timeout: 10s
  # The first start downloads the models and compiles the kernels.
  start_period: 30m

services:
  tokenizer:
    <<: *service
    build: { context: ., target: base }
    command: [tokenizer]
    environment: *model
    volumes: ["cache:/cache"]
    healthcheck:
      <<: *health
      test: [CMD, python, -m, lockstep.probe, "127.0.0.1:50051"]

  generator:
    <<: *service
    build:
      context: .
      target: generator
      args: [TORCH_INDEX_URL]
    command: [generator]
    environment:
      <<: *model
      LOCKSTEP_DRAFT: HuggingFaceTB/SmolLM2-135M-Instruct
    volumes: ["cache:/cache"]
    healthcheck:
      <<: *health
      test: [CMD, python, -m, lockstep.probe, "127.0.0.1:50052"]

  gateway:
    <<: *service
    build: { context: ., target: base }
    command: [gateway, --tokenizer, "tokenizer:50051", --generator, "generator:50052"]
    environment: *access
    ports: ["127.0.0.1:8000:8000"]
    depends_on: [tokenizer, generator]
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:8000/health")

volumes:
  cache:
