"""Gives the timed executor a KV cache, for vLLM's own offloading connector to copy to and from.

Each position gets a pattern that depends on the tokens so far, the weights and the adapter. A request that
is given any other bytes as its cached prefix gets another answer, as from a real model.
"""

import ctypes
import signal
import time
import zlib
from pathlib import Path

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import REGION_SEGMENTS, SharedOffloadRegion
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.outputs import KVConnectorOutput

LAYER = "layers.0.attn"
TOKEN_BYTES = 256
COPY_S_PER_TOKEN = 131_072 / 25e9  # an 8B model's KV, over PCIe
_LANES = np.arange(1, TOKEN_BYTES // 4, 2, dtype=np.uint64)
_ODD, _MASK = 0x9E3779B97F4A7C15, 2**64 - 1


class Pattern:
    """What one request's blocks should hold."""

    def __init__(self, new, salt):
        self.block_ids = list(new.block_ids[0])
        files = sorted(Path(new.lora_request.lora_path).glob("adapter_*")) if new.lora_request else []
        self.marks = [hash((salt, zlib.crc32(b"".join(map(Path.read_bytes, files))))) & _MASK]
        for token in new.prefill_token_ids:
            self.add(token)

    def add(self, token):
        self.marks.append((self.marks[-1] + token + 1) * _ODD & _MASK)

    def at(self, start, end, block_tokens):
        """The rows of the cache for these positions, and their contents."""
        blocks, offsets = np.divmod(np.arange(start, end), block_tokens)
        marks = np.array(self.marks[start + 1 : end + 1], dtype=np.uint64)
        return np.array(self.block_ids)[blocks] * block_tokens + offsets, marks[:, None] * _LANES


class Copier(OffloadingWorker):
    """Stands in for the CUDA streams that copy between the device and host memory."""

    def __init__(self, spec, speed):
        size = spec.kv_bytes_per_chunk
        self.region = SharedOffloadRegion(
            spec.config.engine_id, spec.num_chunks, 0, size, size, num_segments=REGION_SEGMENTS
        )
        if not hasattr(spec, "secondary_tier_configs"):  # nothing else will open it
            self.region._unlink()
        assert spec.blocks_per_chunk == 1
        self.chunks = self.region.base_tensor.view(spec.num_chunks, size).numpy()
        self.s_per_byte = COPY_S_PER_TOKEN / TOKEN_BYTES / speed
        self.jobs, self.free_at = {}, {True: 0.0, False: 0.0}

    def submit_store(self, job_id, device_ptrs, dst_spec):
        return self.copy(job_id, device_ptrs, dst_spec, is_load=False)

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        return self.copy(job_id, device_ptrs, src_spec, is_load=True)

    def copy(self, job_id, device, host, is_load):
        for block, size, chunk in zip(
            device.ptrs.tolist(), device.sizes.tolist(), host.chunk_ids, strict=True
        ):
            row = self.chunks[chunk].ctypes.data
            ctypes.memmove(*((block, row) if is_load else (row, block)), size)
        size = int(device.sizes.sum())
        due = self.free_at[is_load] = max(self.free_at[is_load], time.monotonic()) + size * self.s_per_byte
        self.jobs[job_id] = due, TransferResult(job_id, True, size, size * self.s_per_byte)
        return True

    def get_finished(self):
        done = [job_id for job_id, (due, _) in self.jobs.items() if due <= time.monotonic()]
        return [self.jobs.pop(job_id)[1] for job_id in done]

    def wait(self, job_ids):
        pass  # the bytes are already there


class Cache:
    """The device's KV, and the worker's half of the connector."""

    def __init__(self, config, cache_config, speed):
        self.block_tokens = config.cache_config.block_size
        self.rows = np.zeros((cache_config.num_blocks * self.block_tokens, len(_LANES)), dtype=np.uint64)
        self.patterns, self.checked_tokens, self.wrong_tokens = {}, 0, 0
        CPUOffloadingSpec.get_worker = lambda spec, _caches: Copier(spec, speed)
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
        tensor = torch.from_numpy(self.rows.view(np.float16))
        self.connector.register_kv_caches({LAYER: tensor.view(-1, 1, self.block_tokens, TOKEN_BYTES // 2)})

    def step(self, plan, salt):
        """Computes the plan's tokens, and returns the requests whose cached prefix is wrong."""
        self.connector.handle_preemptions(plan.kv_connector_metadata)
        self.connector.bind_connector_metadata(plan.kv_connector_metadata)
        self.connector.start_load_kv(None)
        for request_id in plan.finished_req_ids:
            self.patterns.pop(request_id, None)
        cached = plan.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for request_id, block_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
            self.patterns[request_id].block_ids += block_ids[0] if block_ids else ()
        for new in plan.scheduled_new_reqs:
            self.patterns[new.req_id], computed[new.req_id] = Pattern(new, salt), new.num_computed_tokens
        for request_id, tokens in plan.num_scheduled_tokens.items():
            self.write(self.patterns[request_id], computed[request_id], tokens)
        return [new.req_id for new in plan.scheduled_new_reqs if self.is_wrong(new)]

    def write(self, pattern, start, tokens):
        if tokens == 1:
            block, offset = divmod(start, self.block_tokens)
            row = self.rows[pattern.block_ids[block] * self.block_tokens + offset]
            np.multiply(_LANES, pattern.marks[start + 1], out=row)
        else:
            rows, contents = pattern.at(start, start + tokens, self.block_tokens)
            self.rows[rows] = contents

    def is_wrong(self, new):
        rows, contents = self.patterns[new.req_id].at(0, new.num_computed_tokens, self.block_tokens)
        wrong = int((self.rows[rows] != contents).any(axis=1).sum())
        self.checked_tokens, self.wrong_tokens = self.checked_tokens + len(rows), self.wrong_tokens + wrong
        return wrong > 0

    def results(self, plan):
        self.connector.wait_for_save()
        results = self.connector.get_transfer_results(plan.finished_req_ids)
        output = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=self.connector.build_connector_worker_meta(),
        )
        self.connector.clear_connector_metadata()
        return output

    # Tests call the rest through /collective_rpc.

    def count_tokens(self):
        return {"checked": self.checked_tokens, "wrong": self.wrong_tokens}

    def spoil_host_memory(self):
        """Flips one bit of each block."""
        self.connector.connector_worker.worker.chunks[:, -1] ^= 1

    def signal_mid_transfer(self, number):
        """The next time that a peer pulls, this process sends half of the blocks and then gets the signal."""
        from vllm.v1.kv_offload.tiering.p2p.data import NixlTransport

        write = NixlTransport.write_blocks

        def write_half(transport, peer, own, theirs):
            NixlTransport.write_blocks = write
            half = write(transport, peer, own[: len(own) // 2], theirs[: len(own) // 2])
            handle = transport._inflight.pop(half).handle
            while transport._agent.check_xfer_state(handle) == "PROC":
                time.sleep(0.001)
            signal.raise_signal(int(number))
            return write(transport, peer, own, theirs)

        NixlTransport.write_blocks = write_half
