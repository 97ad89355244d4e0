"""A cluster that is already running: a private Ray, with a Serve config applied as KubeRay would apply it.

Reads the config as a line of JSON. For each later line, prints its address and its applications.
"""

import json
import logging
import sys

from shohin.api.ray.loopback import prepare_private_ray, private_ray


def main():
    prepare_private_ray()
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    config = ServeDeploySchema.model_validate_json(sys.stdin.readline())
    with private_ray(cpus=3, logging_level=logging.ERROR, log_to_driver=False) as address:
        serve.start(proxy_location=config.proxy_location, http_options=config.http_options.model_dump())
        _get_global_client().deploy_apps(config)
        for _ in sys.stdin:
            applications = _get_global_client().get_serve_details()["applications"]
            print(json.dumps({"address": address, "applications": applications}, default=str), flush=True)


if __name__ == "__main__":
    main()
