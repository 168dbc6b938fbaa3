# Spark, Ray and an object store on one host. docs/deployment.md says how to start it.
name: bedwatch

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${STORE_KEY:?set it in docker/.env}
  AWS_SECRET_ACCESS_KEY: ${STORE_SECRET:?set it in docker/.env}

x-ray: &ray
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in docker/.env}

x-node: &node
  image: bedwatch
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  store:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 port asks for keys, so the others stay inside the container.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=1024
      -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment: *keys
    volumes: ["store:/data"]
    ports: ["127.0.0.1:8333:8333"]
    healthcheck:
      test: ["CMD-SHELL", "echo 's3.bucket.create -name lake' | weed shell -master 127.0.0.1:9333"]
      interval: 1h
      start_period: 2m
      start_interval: 2s

  spark-master:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: spark-class org.apache.spark.deploy.master.Master --host spark-master
    environment:
      SPARK_MASTER_OPTS: -Dspark.master.rest.enabled=false -Dspark.ui.killEnabled=false

  spark-worker:
    <<: *node
    command: spark-class org.apache.spark.deploy.worker.Worker spark://spark-master:7077 --work-dir /tmp/work
    depends_on: [spark-master]
    deploy: {replicas: 2}

  ray-head:
    <<: *node
    command: ray start --head --block --dashboard-host 0.0.0.0
    environment:
      <<: [*ray, *keys]
      AWS_ENDPOINT_URL: http://store:8333
    shm_size: 2gb
    ports: ["127.0.0.1:8265:8265"]
    depends_on: [spark-master]

  ray-worker:
    <<: *node
    command: ray start --block --address ray-head:6379
    environment: *ray
    shm_size: 2gb
    depends_on: [ray-head]

  ray-gpu:
    <<: *node
    profiles: [gpu]
    image: bedwatch:gpu
    build: {context: .., dockerfile: docker/Dockerfile, target: gpu}
    command: ray start --block --address ray-head:6379
    environment: *ray
    shm_size: 2gb
    depends_on: [ray-head]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  store:
