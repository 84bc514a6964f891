"""What a batch tells its user before it begins, about how it understood the rows."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence

from dpmesh._errors import UsageError
from dpmesh.client._batch.reading.rows import ENVELOPE
from dpmesh.client._batch.reading.source import Source
from dpmesh.client._batch.writing.results import output_name

_LISTED = 12


def main_model(source: Source, served: Mapping[str, Sequence[str]]) -> tuple[str, str]:
    """The first served model that the rows ask for, and a notice if some ask for one that is not served.

    `served` has each model's other names. If no row asks for a served model, it raises.
    """
    known = {name: model for model, aliases in served.items() for name in (model, *aliases)}
    if len(served) == 1:
        known[""] = next(iter(served))
    unknown = [name for name in source.census.models if name not in known]
    model = next((known[name] for name in source.census.models if name in known), "")
    if not unknown:
        return model, ""
    asked = f"ask for model {unknown[0][:100]!r}" if unknown[0] else "name no model"
    problem = f"rows of {source.name} {asked}, but the mesh serves {_listed(served) or 'nothing'}"
    if source.recipe.override_model or unknown[0] == source.recipe.defaults.get("model", ""):
        advice = f"give one of those to {'--override-model' if source.recipe.override_model else '--name'}"
    else:
        advice = (
            f"--override-model {shlex.quote(model or next(iter(served), 'NAME'))} sends every row to that one"
        )
    if not model:
        raise UsageError(f"the {problem}; {advice}")
    return model, f"Some {problem}. They will be errors; {advice}."


def about_columns(source: Source) -> Iterator[str]:
    """No column becomes a setting, or fails to, without a word."""
    census, recipe = source.census, source.recipe
    if absent := [
        name for name in recipe.setting_columns or () if name not in census.columns and source.count
    ]:
        raise UsageError(f"{source.name} has no column {absent[0]!r}; it has {_listed(census.columns)}")
    used = [name for name in census.like_settings if name in recipe.settings]
    if used and recipe.setting_columns is None:
        yield (
            f"Columns used as settings of each request: {_listed(used, len(used))}. If any is data, "
            "name only the true settings in --setting-columns, or give --setting-columns none."
        )
    not_data = {"custom_id", *(recipe.named_columns or ("prompt", "messages")), *recipe.settings}
    not_data.update(ENVELOPE if census.requests else ())
    data = [name for name in census.columns if name not in not_data]
    data.sort(key=lambda name: name not in census.like_settings)
    if data:
        looks_set = data[0] in census.like_settings and recipe.setting_columns is None
        hint = f" To use one as a setting, give --setting-columns {data[0]}." if looks_set else ""
        yield f"Columns copied to the output as data: {_listed(data)}.{hint}"
    for name in census.columns:
        if (renamed := output_name(name, census.columns)) != name:
            yield f"The column {name!r} is {renamed!r} in the output, which has a {name!r} of its own."
    if census.requests and (recipe.chat or recipe.system):
        yield "--chat and --system do not change the rows that are in OpenAI's batch format."
    if census.unsampled and recipe.defaults.keys() - {"model"}:
        yield f"The sampling flags apply to chats and completions; {census.unsampled:,} row(s) are neither."


def _listed(names: Iterable[str], most: int = _LISTED) -> str:
    quoted = [repr(name[:100]) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")
