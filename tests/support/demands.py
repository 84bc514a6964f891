"""What the scheduler is told of a JSON body."""

from dpmesh.client._calls.starts import http_start


def demand_of(path, body):
    return http_start(path, body, {})[1].demand
