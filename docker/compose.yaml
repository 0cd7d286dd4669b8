# The training job on two hosts of two ranks each:
#
#     docker compose -f docker/compose.yaml up --build --exit-code-from first
name: distops

x-host: &host
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: cpu
  init: true
  volumes:
    - keys:/home/distops/.ssh

services:
  first:
    <<: *host
    hostname: first
    command: [distops, run, --hosts, "first:2,second:2", launch/train_digits.py]
    depends_on:
      second:
        condition: service_healthy

  second:
    <<: *host
    hostname: second
    command: [serve-ssh]
    healthcheck:
      test: [CMD, ssh, localhost, "true"]
      interval: 2s
      retries: 15

volumes:
  keys:
