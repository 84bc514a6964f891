"""Runs the scheduler's core against sim engines in virtual time, with requests that a test makes up."""

from collections import Counter
from itertools import count

from dpmesh._simulator.fleet import NEVER, Clock, ClockedEngine, SimRequest
from dpmesh._simulator.mesh import SimMesh
from dpmesh._simulator.traffic import Arrival, pieces


class Scene(SimMesh):
    def __init__(self, *fleet, plans_ahead=False, **options):
        clock = Clock()
        self.engines = [ClockedEngine(clock, hardware, plans_ahead) for hardware in fleet]
        super().__init__(clock, self.engines, **options)
        self._ids, self._fields = count(1), {}

    def send(self, prompt_tokens, output_tokens, blocks=(), **fields):
        request = Arrival(self.clock.now, prompt_tokens, output_tokens, pieces(blocks, prompt_tokens, 128))
        return self.send_request(request, **fields)

    def send_request(self, request, **fields):
        job = SimRequest.of(request, next(self._ids))
        self._fields[job.id] = fields
        self.arrive(job)
        return job

    def request_for(self, job):
        request = super().request_for(job)
        request.MergeFrom(type(request)(**self._fields[job.id]))
        return request

    def run(self, seconds=NEVER):
        self.clock.run_until(self.clock.now + seconds)

    def finish(self, jobs):
        while not all(job.settled for job in jobs):
            self.run(0.1 / self.engines[0].batcher.hardware.speed)


def homes(jobs):
    return Counter(job.lease.replica_id for job in jobs)
