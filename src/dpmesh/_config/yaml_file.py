"""Reads a YAML file that a user wrote, and words what is wrong with it in one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from dpmesh._errors import UsageError

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 64


@contextmanager
def loading_yaml(path: Path) -> Iterator[yaml.SafeLoader]:
    """YAML's own messages would quote the line, which may hold a key."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UsageError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
        yield yaml.SafeLoader(data)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "a tab cannot indent YAML; use spaces" if r"'\t'" in str(error.problem) else error.problem
        if error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
            problem = f"{problem}; the file holds no-break spaces, which YAML does not take for spaces"
        raise UsageError(f"{path}, line {line}: {problem}") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise UsageError(f"{path} is nested over {MAX_DEPTH} levels deep") from None
