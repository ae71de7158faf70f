# Added to compose.yaml, so that the tests need no image registry.
services:
  prometheus:
    image: !reset null
    build:
      context: ../tests/deploy
      dockerfile: prometheus.Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE}
