"""Gives vLLM's CPU workers the two collectives that expert parallelism needs, and that they lack."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Extension:
    """Naming it in --worker-extension-cls makes each worker import this module."""


def own_rows(communicator, sizes):
    start = sum(sizes[: communicator.rank_in_group])
    return slice(start, start + sizes[communicator.rank_in_group])


def all_gatherv(self, input_, dim=0, sizes=None):
    if isinstance(input_, list):
        return [all_gatherv(self, tensor, dim, sizes) for tensor in input_]
    whole = input_.new_zeros((sum(sizes), *input_.shape[1:]))
    whole[own_rows(self, sizes)] = input_
    torch.distributed.all_reduce(whole, group=self.device_group)
    return whole


def reduce_scatterv(self, input_, dim=0, sizes=None):
    whole = input_.clone()
    torch.distributed.all_reduce(whole, group=self.device_group)
    return whole[own_rows(self, sizes)]


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
