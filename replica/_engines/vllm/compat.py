"""Holds every difference between the supported vLLM versions, each found by feature."""

from argparse import Namespace

from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

try:
    from vllm.entrypoints.common import cli_args
except ImportError:  # 0.32
    from vllm.entrypoints.launchers import cli_args

__all__ = ["cli_args", "load_parser_plugins"]


def load_parser_plugins(args: Namespace) -> None:
    if hasattr(cli_args, "init_parser_plugin"):
        cli_args.init_parser_plugin(args)
        return
    if args.tool_parser_plugin:  # 0.32
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
