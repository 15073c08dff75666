"""Telling a text database that was cut short from one in which records were deleted.

MIOpen rewrites a file without checking its writes, so a full disk silently drops the file's tail.
Later records are appended to whatever is left, and may be ones that the tail had held.
"""

import re
from itertools import pairwise

from lanewise_miopen.databases.text_format import Records, as_utf8

# A full disk cuts between blocks, so a smaller file is either whole or empty.
_BLOCK_BYTES = 512


def keys_in(data: bytes) -> list[bytes]:
    lines = as_utf8(data).removeprefix(b"\xef\xbb\xbf").splitlines()
    return list(dict.fromkeys(line.partition(b"=")[0].strip() for line in lines if line.strip()))


def proves_deletion(seed: Records, missing: set[bytes], keys: list[bytes], *, meant: bool) -> bool:
    """Whether a sound file with ``keys`` shows that it lacks records by intent.

    ``meant`` says that deletions are to be expected. Without it they must be single records.
    """
    order = list(seed)
    first_gone, last_gone = order[0] in missing, order[-1] in missing
    if 2 * len(missing) > len(order) and (first_gone or last_gone):
        return False
    if meant:
        return not last_gone or sum(len(line) + 1 for line in seed.values()) < _BLOCK_BYTES
    kept = [key for key in order if key not in missing]
    gap = any(a in missing and b in missing for a, b in pairwise(order))
    return not (last_gone or gap) and keys[: len(kept)] == kept


def fused_key(seed: Records, keys: list[bytes]) -> bytes | None:
    """A new key that begins with what was left of the seed's key at a cut."""
    lost, found = next(((a, b) for a, b in zip(seed, keys, strict=False) if a != b), (b"", b""))
    if not found or found in seed or found[0] != lost[0] or lost in keys:
        return None
    is_odd = _shape(found) not in set(map(_shape, seed)) or len(found) > max(map(len, seed))
    return found if is_odd else None


def _shape(key: bytes) -> bytes:
    """Each kind of problem has a fixed number of fields."""
    return re.sub(rb"[^-x]+", b"0", key)
