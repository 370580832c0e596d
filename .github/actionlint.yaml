self-hosted-runner:
  labels: [gpu]
config-variables: [GPU_PYTHON]
