"""``show`` and ``prune``."""

import shutil
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from lanewise_migraphx import files
from lanewise_migraphx.model.description import Model, StrPath
from lanewise_migraphx.model.identity import identify
from lanewise_migraphx.store import FORMAT, Store, losers, read_verdict

# Only names of this form are ours: the store may be a folder that holds other things.
_DIGEST = "[0-9a-f]" * files.DIGEST_LENGTH
_IDENTITY = {"shapes", "precision", "provider", "software", "device", "model"}


def _homes(store: Store, model: Model | None) -> list[Path]:
    pattern = f"models/{model.digest if model else _DIGEST}"
    return sorted(filter(Path.is_dir, store.root.glob(pattern))) if store.exists else []


def _identity(entry: Path) -> dict[str, Any] | None:
    record = files.read_record(entry / "entry.json")
    return record if record and record.keys() >= _IDENTITY else None


def _last_used(entry: Path) -> float:
    return (entry / "entry.json").stat().st_mtime


def _describe(entry: Path, identity: dict[str, Any]) -> dict[str, Any]:
    verdict = read_verdict(entry)
    return identity | {
        "winner": verdict and verdict.winner,
        "summary": verdict and verdict.summary,
        "programs": sorted(path.name.rpartition("-")[0] for path in entry.glob("programs/*")),
        "last_used": datetime.fromtimestamp(_last_used(entry), timezone.utc).isoformat(
            timespec="seconds"
        ),
        "bytes": files.folder_bytes(entry),
    }


def inventory(root: StrPath | None, model: StrPath | None) -> dict[str, Any]:
    store = Store(root)
    models: list[dict[str, Any]] = []
    with store.failures("read"):
        for home in _homes(store, identify(model, store.notes) if model else None):
            identities = {entry: _identity(entry) for entry in sorted(home.glob(_DIGEST))}
            entries = [_describe(entry, found) for entry, found in identities.items() if found]
            path = (
                max(entries, key=lambda e: e["last_used"])["model"] if entries else "(unfinished)"
            )
            size = files.folder_bytes(home)
            models.append({"path": path, "digest": home.name, "bytes": size, "entries": entries})
    total = sum(found["bytes"] for found in models)
    return {"format": FORMAT, "store": str(store.root), "bytes": total, "models": models}


def _removable(home: Path, unused_since: float | None) -> Iterator[tuple[Path, str]]:
    identities = {entry: _identity(entry) for entry in sorted(home.glob(_DIGEST))}
    kept = {
        entry: found
        for entry, found in identities.items()
        if found and (unused_since is None or _last_used(entry) >= unused_since)
    }
    if not kept:
        yield home, "not used lately" if any(identities.values()) else "left unfinished"
        return
    graphs = {files.digest(found["shapes"]) for found in kept.values()}
    for path in home.glob(f"graphs/{_DIGEST}.*"):
        if path.stem not in graphs:
            yield path, "not used lately"
    for path in (*home.glob("scratch/*"), *home.glob("graphs/.*.draft")):
        yield path, "left unfinished"
    for entry, found in identities.items():
        if entry in kept:
            yield from ((folder, "lost its search") for folder in losers(entry))
        else:
            yield entry, "not used lately" if found else "left unfinished"


def _remove(path: Path) -> None:
    """A kill half-way is harmless: a program that lacks any of its files counts as absent."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def prune(
    root: StrPath | None,
    model: StrPath | None,
    *,
    unused_for: float | None,
    everything: bool,
    dry_run: bool,
) -> dict[str, Any]:
    """Remove leftovers and losers; and on request what is ``unused_for`` seconds, or everything."""
    store = Store(root)
    unused_since = None if unused_for is None else time.time() - unused_for
    removed: list[dict[str, Any]] = []
    in_use = []
    with store.failures():
        for home in _homes(store, identify(model, store.notes) if model else None):
            try:
                with files.locked(store.lock_path(home.name), wait=False):
                    found = [(home, "asked for")] if everything else _removable(home, unused_since)
                    for path, reason in list(found):
                        size = path.stat().st_size if path.is_file() else files.folder_bytes(path)
                        name = str(path.relative_to(store.root))
                        removed.append({"path": name, "reason": reason, "bytes": size})
                        if not dry_run:
                            _remove(path)
            except BlockingIOError:
                in_use.append(str(home.relative_to(store.root)))
    total = sum(item["bytes"] for item in removed)
    return {"dry_run": dry_run, "bytes": total, "removed": removed, "in_use": in_use}
