"""The user's private folder on local disk, and who is using the workers' folders in it."""

import fcntl
import os
import stat
from contextlib import suppress

from lanewise_miopen.disk import files
from lanewise_miopen.disk.layout import names_in, temp_dir
from lanewise_miopen.disk.mounts import mount_of
from lanewise_miopen.report import explain

SCRATCH_VARIABLE = "LANEWISE_MIOPEN_SCRATCH"
FALLBACKS = ("/tmp", "/var/tmp", "/dev/shm")

WORKER_PREFIX, CACHE_PREFIX = "worker-", "compiled-"
# Out of the way of shell scripts, which redirect 0 to 9 by number.
_FIRST_DESCRIPTOR = 64


def private_root(notes: list[str]) -> str:
    """The first usable place. ``notes`` gains a line if a better one had to be refused."""
    named = os.environ.get(SCRATCH_VARIABLE)
    places = [os.path.abspath(named)] if named else []
    places += [place for place in (temp_dir(), *FALLBACKS) if not mount_of(place).is_network]
    refusals = []
    for place in dict.fromkeys(places):
        root = os.path.join(place, f"lanewise-miopen-{os.geteuid()}")
        try:
            if named and place == places[0]:
                os.makedirs(place, exist_ok=True)
            _make_private(root)
        except OSError as error:
            refusals.append(explain(error))
        else:
            notes += [f"{refusal}; using {root} instead" for refusal in refusals[:1]]
            return root
    raise OSError(f"no private folder can be made on local disk ({'; '.join(refusals)})")


def worker_folders(root: str, prefix: str = WORKER_PREFIX) -> list[str]:
    paths = (os.path.join(root, name) for name in names_in(root) if name.startswith(prefix))
    return list(filter(is_own_folder, paths))


def is_own_folder(path: str) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def new_folder(root: str) -> tuple[str, int]:
    """A new worker's folder, and a descriptor that marks it as in use while any copy is open."""
    while True:
        path = os.path.join(root, f"{WORKER_PREFIX}{os.getpid()}-{files.token()}")
        os.mkdir(path, 0o700)
        # Until it is claimed, another run may take it for a leftover and remove it.
        if (descriptor := claim(path, fcntl.LOCK_SH)) is not None:
            return path, descriptor


def claim(path: str, mode: int = fcntl.LOCK_EX) -> int | None:
    """Lock a folder, unless it is in use or gone. The kernel unlocks it however we die."""
    with suppress(FileNotFoundError, BlockingIOError):
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):  # not removed meanwhile
                return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTOR)
        finally:
            os.close(descriptor)
    return None


def _make_private(root: str) -> None:
    if "~" in root:
        raise OSError(f"{root} has a '~' in it, which MIOpen would replace")
    with suppress(FileExistsError):
        os.mkdir(root, 0o700)
    if not is_own_folder(root):
        raise OSError(f"{root} is a link, a file or another user's folder")
    if stat.S_IMODE(os.stat(root).st_mode) != 0o700:
        os.chmod(root, 0o700)
    files.require_writable(root)
