# One node: `docker compose up -d` serves the profile mine.env beside this file.
# See docs/containers.md.
# The ${...} values come from your shell, or from a file .env beside this one.
services:
  server:
    build: .
    image: vllm-ds4-overlay:local
    command: ["${PROFILE:-/here/mine.env}"]
    environment:
      # Any key of a profile may be added here. An empty one leaves the profile's value.
      MODEL: ${MODEL:-}
      HOST: ${HOST:-}
      PORT: ${PORT:-}
      API_KEY: ${API_KEY:-}
      HF_TOKEN: ${HF_TOKEN:-}
      # So may any option of `supervise`, as DS4_SUPERVISE_<OPTION>.
      DS4_SUPERVISE_METRICS_PORT: ${METRICS_PORT:-}
      # On the host's network, the API stays on loopback unless HOST says otherwise.
      DS4_DEFAULT_HOST: 127.0.0.1
    volumes:
      - .:/here:ro
      - type: bind
        source: ${MODELS:-/models}
        target: /models
        read_only: true
        bind: {create_host_path: true}
      - type: bind
        source: ${HF_HOME:-~/.cache/huggingface}
        target: /root/.cache/huggingface
        bind: {create_host_path: true}
      - kernels:/root/.cache
    network_mode: host
    # Docker's own 64 MiB of /dev/shm is too small for vLLM's queues and for NCCL.
    ipc: host
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    restart: unless-stopped
    # Running requests have 60 s to end. The supervisor then stops the head and the workers.
    stop_grace_period: 140s

volumes:
  kernels:
