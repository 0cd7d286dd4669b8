# The training job on two hosts of two ranks each:
#
#     docker compose -f docker/compose.yaml up --build
name: distops

x-host: &host
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: cpu
  init: true
  volumes:
    - home:/home/distops  # shared, so both find the token that distops makes there

services:
  first:
    <<: *host
    command: distops run -n 2 --nnodes 2 --node-rank 0 --master-addr first launch/train_digits.py

  second:
    <<: *host
    command: distops run -n 2 --nnodes 2 --node-rank 1 --master-addr first launch/train_digits.py
    depends_on: [first]

volumes:
  home:
