"""Prints vLLM's own list of routes and flags, with every optional route turned on. It runs beside vLLM."""

import json
import os
from typing import get_args
from unittest.mock import Mock

os.environ |= {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_ENABLE_COHERE_API": "1",
}

from vllm.entrypoints.launchers.app import build_app
from vllm.tasks import SupportedTask
from vllm.utils.argparse_utils import FlexibleArgumentParser

from dpmesh.replica._engines.vllm.compat import cli_args

EVERYTHING = """--enable-tokenizer-info-endpoint --enable-offline-docs --enable-fault-tolerance --enable-lora
--profiler-config {"profiler":"cuda"}"""

parser = cli_args.make_arg_parser(FlexibleArgumentParser(add_help=False))
tasks = tuple(task for kind in get_args(SupportedTask) for task in get_args(kind) or [kind])
model = Mock(hf_config=Mock(num_labels=1), **{"get_pooling_task.return_value": "embed"})
routes = set()
for task in ("embed", "classify", "token_embed"):
    model.get_pooling_task.return_value = task
    for route in build_app(parser.parse_args(EVERYTHING.split()), tasks, model).routes:
        routes |= {(route.path, method) for method in getattr(route, "methods", None) or ["*"]}
flags = [action.option_strings for action in parser._actions if action.option_strings]
print(json.dumps({"routes": sorted(routes), "flags": flags}))
