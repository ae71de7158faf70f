# Added to compose.replicated.yaml, so that the tests need no image registry.
services:
  etcd:
    image: !reset null
    build:
      context: ${ETCD_CONTEXT}
      args:
        BASE_IMAGE: ${BASE_IMAGE}
