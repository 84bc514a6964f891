# One host, with a replica on each GPU. The scheduler and the shim restart without reloading a model.
name: dpmesh

x-part: &part
  init: true
  restart: unless-stopped
  stop_grace_period: 60s  # open requests get 30 s
  secrets: [token]
  environment:
    DPCTL_SCHEDULER: &schedulers scheduler:7070,standby:7070

x-control: &control
  <<: *part
  build: {context: .., dockerfile: deploy/Dockerfile, target: control}

services:
  scheduler: &scheduler
    <<: *control
    command: [scheduler, --listen, "0.0.0.0:7070", --token-file, /run/secrets/token]
    environment:
      DPCTL_API_KEYS:

  standby: *scheduler

  shim:
    <<: *control
    command: [shim, --host, 0.0.0.0, --token-file, /run/secrets/token]
    ports: ["${BIND:-127.0.0.1}:8000:8000", "${BIND:-127.0.0.1}:7071:7071"]
    healthcheck:
      test: [CMD, dpctl, wait, --ready, "1", --timeout, "5", --token-file, /run/secrets/token]
      start_period: 30m

  replicas:
    <<: *part
    build: {context: .., dockerfile: deploy/Dockerfile, target: replica}
    command: [up, "${MODEL:-Qwen/Qwen3-8B}", --join, *schedulers, --state-dir, /state, --token-file, /run/secrets/token]
    environment:
      HF_TOKEN:
    shm_size: 16gb  # add --kv-share for each replica, if you use it
    volumes: ["cache:/root/.cache", "state:/state"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

secrets:
  token:
    environment: DPCTL_TOKEN

volumes:
  cache:
  state:
