"""The reports of ``show``, ``prune`` and ``doctor`` as people read them."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.filesize import decimal

from lanewise_migraphx.drawing import grid, plain
from lanewise_migraphx.model.shapes import describe


def inventory(found: dict[str, Any]) -> Iterator[RenderableType]:
    yield plain(f"{found['store']}: {decimal(found['bytes'])}" + ", empty" * (not found["models"]))
    for model in found["models"]:
        yield plain(
            f"\n{model['path']} ({model['digest'][:12]}): {decimal(model['bytes'])}", "bold"
        )
        rows = [
            [
                describe(entry["shapes"]),
                " ".join([entry["precision"], *map("=".join, entry["switches"].items())]),
                f"{entry['provider']}, {entry['software'].get('onnxruntime')}, {entry['device']}",
                entry["winner"] or ("none passed" if entry["summary"] else "not tuned"),
                ", ".join(entry["programs"]),
                entry["last_used"][:10],
                decimal(entry["bytes"]),
            ]
            for entry in model["entries"]
        ]
        names = ["shapes", "precision", "runs on", "winner", "programs", "last used"]
        yield grid(names, ["size"], rows)
    yield from _damage(found)


def _damage(found: dict[str, Any]) -> Iterator[RenderableType]:
    for path in found["damaged"]:
        yield plain(f"Damaged, and kept until the next session or search mends it: {path}")


def pruned(found: dict[str, Any]) -> Iterator[RenderableType]:
    if found["removed"]:
        rows = [[item["path"], item["reason"], decimal(item["bytes"])] for item in found["removed"]]
        yield grid(["path", "reason"], ["size"], rows)
    yield from _damage(found)
    for name in found["in_use"]:
        yield plain(f"Left alone, since it is in use: {name}")
    yield plain(f"{'Would free' if found['dry_run'] else 'Freed'} {decimal(found['bytes'])}.")


def diagnosis(found: dict[str, Any]) -> Iterator[RenderableType]:
    rows = [
        ["wheel", found["wheel"] or "none"],
        ["installed", ", ".join(found["installed"])],
        ["providers", ", ".join(found["providers"])],
        ["dialect", found["dialect"]],
        ["precisions", ", ".join(found["precisions"])],
        *([item["name"], item["path"] or item["error"]] for item in found["libraries"]),
        *([f"device {index}", kind] for index, kind in enumerate(found["devices"])),
        ["store", found["store"]],
    ]
    yield grid([f"{found['provider']} provider", ""], [], (row for row in rows if row[1]))
    if found["variables"]:
        yield plain("These would interfere with a plain session. Trials run without them.")
        rows = [[f"{item['name']}={item['value']}", item["effect"]] for item in found["variables"]]
        yield grid(["variable", "effect"], [], rows)
    for problem in found["problems"]:
        yield plain(f"Problem: {problem}", "bold")
    if not found["problems"]:
        yield plain("Ready.", "bold")
