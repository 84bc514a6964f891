"""Gives vLLM's CPU workers what they lack for expert parallelism: two collectives, and the expert map."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts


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


def apply(self, *, topk_ids, topk_weights, expert_map, original=CPUUnquantizedExperts.apply, **others):
    """Another rank's expert is -1 in the map, and counts for nothing here."""
    local = expert_map[topk_ids.long()].to(topk_ids.dtype)
    weights = topk_weights * (local >= 0)
    return original(self, topk_ids=local.clamp(min=0), topk_weights=weights, expert_map=None, **others)


CPUUnquantizedExperts.apply = apply
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
