"""Reads CSV as spreadsheets and people save it. Every cell stays text."""

import csv
from collections.abc import Iterator
from itertools import chain, islice

from dpmesh._errors import UsageError
from dpmesh._net.transport import MAX_REQUEST_BYTES
from dpmesh.client._batch.reading.recipe import Recipe

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50


def read_records(name: str, lines: Iterator[str], recipe: Recipe) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with the line where it begins."""
    csv.field_size_limit(MAX_REQUEST_BYTES)
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    if not any(map(str.strip, top)) and not any(map(str.strip, lines)):
        return
    above, separator, header = _find_header(name, top, recipe)
    is_spaced = f"{separator} " in top[above]
    reader = csv.reader(
        chain(top[above:], lines), delimiter=separator, skipinitialspace=is_spaced, strict=True
    )
    line, first = above + 1, None
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"{len(cells)} cells, where the header has {len(header)}")
            if first and any(map(str.strip, cells)) and (cells != first or len(first) == 1):
                cells += [""] * (len(header) - len(cells))
                pairs = enumerate(zip(header, cells, strict=False), 1)
                yield line, {key or f"column_{n}": cell for n, (key, cell) in pairs if key or cell}
            line, first = above + reader.line_num + 1, first or cells
    except csv.Error as error:
        raise UsageError(
            f"{name}, line {line}: {error}; put a cell that holds {separator!r} or a quote in quotes, "
            "and double the quotes within it"
        ) from None


def _find_header(name: str, top: list[str], recipe: Recipe) -> tuple[int, str, list[str]]:
    """The first line with the prompt's columns, in any case and spacing. What stands above it is a title."""
    needed = [recipe.named_columns] if recipe.named_columns else [["prompt"], ["messages"], ["url", "body"]]
    for above, line in enumerate(top):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            header = recipe.respelt(cells)
            if any(set(columns) <= set(header) for columns in needed):
                if len(set(header) - {""}) < len(header) - header.count(""):
                    raise UsageError(f"{name}, line {above + 1}: the header has two columns of one name")
                return above, separator, header
    wanted = " and ".join(map(repr, recipe.named_columns)) or "'prompt' or 'messages'"
    first = next((line.strip() for line in top if line.strip()), "")
    raise UsageError(
        f"{name} has no header with {wanted}; it begins {first[:120]!r}. "
        "Name its columns in --prompt-column or --prompt-template"
    )
