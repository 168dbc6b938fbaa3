"""Start a Ray head with a job server, and a second node without S3 credentials: ray_nodes.py PORT JOBS_PORT AGENT_PORT

`ray start` joins a second node only if Ray may listen on every interface.
"""

import os
import signal
import sys

from ray.cluster_utils import Cluster

port, jobs_port, agent_port = map(int, sys.argv[1:])
cluster, node_options = Cluster(), {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 256 << 20}
cluster.add_node(
    gcs_server_port=port,
    include_dashboard=True,
    dashboard_port=jobs_port,
    dashboard_agent_listen_port=agent_port,
    **node_options,
)
for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
    del os.environ[name]
cluster.add_node(dashboard_agent_listen_port=0, runtime_env_dir_name="second_node", **node_options)
signal.pause()
