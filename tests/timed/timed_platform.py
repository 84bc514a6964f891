"""Lets the official vLLM wheel start without a GPU. It is active whenever this folder is on PYTHONPATH."""

from vllm.platforms.interface import Platform, PlatformEnum


def activate():
    return f"{__name__}.TimedPlatform"


class TimedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    device_control_env_var = "TIMED_VISIBLE_DEVICES"

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "vllm.v1.worker.worker_base.WorkerBase"  # never started

    import_kernels = classmethod(lambda cls: None)
    is_pin_memory_available = classmethod(lambda cls: False)
    get_device_name = classmethod(lambda cls, device_id=0: "timed H100")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 80 * 2**30)
