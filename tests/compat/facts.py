"""The public surface is kept as facts about named things, and a later version must keep each fact true.

A fact that starts with `needs` is a demand on the caller, so there the rule is reversed: none may be added.
"""

from pathlib import Path

import yaml

RELEASED = Path(__file__).parent / "released"
# Defaults that were a guess at what is enough, and that no program can tell from a better guess.
_RETUNED = {"dpctl up --shim-workers": "default 1", "dpctl ray up --shim-workers": "default 1"}


def save(kind, facts):
    listed = {name: sorted(facts[name]) for name in sorted(facts)}
    text = yaml.safe_dump(listed, default_flow_style=None, width=1000)
    (RELEASED / f"{kind}.yaml").write_text(f"# `make record-release` wrote this file.\n{text}")


def check(kind, facts):
    found = breaks(yaml.safe_load((RELEASED / f"{kind}.yaml").read_text()), facts)
    if found:
        raise AssertionError("\n  ".join(["this breaks what was released:", *found]))


def breaks(released, current):
    found = []
    for name, old in released.items():
        if name not in current:
            found.append(f"{name} is gone")
            continue
        new = sorted(current[name])
        kept = [*new, _RETUNED.get(name)]
        lost = [fact for fact in old if fact not in kept and not fact.startswith("needs ")]
        found += [f"{name} has lost {fact!r}, and now has {new}" for fact in lost]
        found += [f"{name} now {fact}" for fact in new if fact not in old and fact.startswith("needs ")]
    return found
