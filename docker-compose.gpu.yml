# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
services:
  generator:
    build:
      target: generator-gpu
    environment:
      LOCKSTEP_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
