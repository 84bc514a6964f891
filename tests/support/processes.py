"""dpctl and vLLM as the processes that users run. A test fails if it leaves one behind."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from dpmesh._net.credentials import Credentials
from tests.support.caller import calling
from tests.support.waiting import LIMIT_S, wait_until

ROOT = Path(__file__).parents[2]
THIS_BIN = Path(sys.executable).parent
FREE_PORTS = ["--listen", "127.0.0.1:0", "--port", "0", "--grpc-port", "0"]
_FAMILY = "DPMESH_TEST_FAMILY"  # marks a process and all its descendants, orphans included


def environment(**extra):
    """SPT_NOENV keeps vLLM's process titles from overwriting the variables that mark a family."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("DPCTL_", "OTEL_"))
    }
    return inherited | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "SPT_NOENV": "1"} | extra


def dpctl(*words, bin=THIS_BIN, env=None, limit_s=LIMIT_S, **options):
    command = [bin / "dpctl", *map(str, words)]
    env = environment(**env or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=limit_s, **options)


def error_line(result):
    """The one line that a failed command ends with."""
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    assert result.stderr.count("dpctl: error: ") == 1, result.stderr
    return result.stderr.splitlines()[-1].removeprefix("dpctl: error: ")


class Process:
    def __init__(self, command, folder, env):
        self.folder = Path(folder)
        self._family = secrets.token_hex(8)
        self.env = {"XDG_STATE_HOME": folder, **env}
        env = environment(**self.env, TMPDIR=folder) | {_FAMILY: self._family}
        with (self.folder / "output").open("wb") as output:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                env=env,
                cwd=folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def logs(self):
        return "".join(path.read_text() for path in self.folder.glob("dpmesh-*/*.log"))

    def expect(self, pattern, limit_s=LIMIT_S):
        def found():
            alive = self.popen.poll() is None
            match = re.search(pattern, self.output)
            assert match or alive, f"it exited without printing {pattern!r}"
            return match

        return wait_until(found, limit_s)

    def family(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_FAMILY) == self._family:
                    found.append(process)
        return found

    def interrupt(self):
        """Ctrl-C, as a terminal sends it."""
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGINT)
        return self.popen.wait(2 * LIMIT_S)


@contextmanager
def running(*command, env=None, kind=Process):
    with tempfile.TemporaryDirectory() as folder:
        process = kind(command, folder, env or {})
        try:
            yield process
            process.interrupt()
            wait_until(lambda: not process.family())
        except BaseException:
            print(process.output, process.logs()[-20_000:])
            raise
        finally:
            for leftover in process.family():
                with suppress(psutil.Error):
                    leftover.kill()
            process.popen.wait()


class Up(Process):
    def wait_ready(self, limit_s=LIMIT_S):
        pattern = r"OpenAI API +(\S+)/v1\n +gRPC +(\S+)\n +Scheduler +(\S+)\n"
        self.url, self.grpc, self.scheduler = self.expect(pattern, limit_s).groups()
        waited = self.dpctl("wait", "--ready", self.expect(r"(\d+) of \d+ replica")[1])
        assert waited.returncode == 0, waited.stderr
        return self

    def calling(self, token=None):
        return calling(self.scheduler, self.url, self.grpc, Credentials(token))

    def dpctl(self, *words, **options):
        return dpctl(*words, "--scheduler", self.scheduler, **{"env": self.env, **options})

    def part(self, name):
        """The scheduler's or the shim's process."""
        (found,) = [process for process in self.family() if process.cmdline()[5:6] == [name]]
        return found

    def replicas(self):
        return json.loads(self.dpctl("replicas", "list", "-o", "json").stdout)


def starting_up(*words, bin=THIS_BIN, env=None):
    return running(bin / "dpctl", "up", *words[:1], *FREE_PORTS, *words[1:], env=env, kind=Up)


@contextmanager
def sim_up(*flags, **options):
    with starting_up("m", "--engine", "sim", *flags, **options) as up:
        yield up.wait_ready()
