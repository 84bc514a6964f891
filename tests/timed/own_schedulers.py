"""Classes for --scheduler-cls, as users might write them."""

from vllm.v1.core.sched.async_scheduler import AsyncScheduler


class Derived(AsyncScheduler):
    def add_request(self, request):
        request.max_tokens = min(request.max_tokens, 100)
        super().add_request(request)


class Wrapping:
    def __init__(self, *args, **kwargs):
        self.__dict__["inner"] = AsyncScheduler(*args, **kwargs)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)
