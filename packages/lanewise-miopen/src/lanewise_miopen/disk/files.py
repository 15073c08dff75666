"""File operations that a kill cannot leave half done."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from lanewise_miopen.disk.layout import Folder, names_in
from lanewise_miopen.report import DamagedError

DRAFT_ENDING = ".lanewise-draft"
DAMAGED_FOLDER = "lanewise-damaged"
MAX_BYTES = 1 << 30

_SLOW_TO_FREE_BYTES = 32 << 20


def token() -> str:
    return os.urandom(6).hex()


def require_regular(path: str) -> int:
    """The size of ``path``. Opening a pipe or a device could block for ever."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise DamagedError(f"{path} is not a regular file")
    return status.st_size


def read(path: str) -> bytes:
    if require_regular(path) > MAX_BYTES:
        raise DamagedError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB")
    with open(path, "rb") as file:
        return file.read()


def write(path: str, data: bytes) -> None:
    """A plain write, for files that nobody else can see yet."""
    with open(path, "wb") as file:
        file.write(data)


def replace(path: str, data: bytes, *, durable: bool = True) -> None:
    """Publish ``data`` atomically, keeping the owner and mode, and any symbolic link to it.

    A ``durable`` file is whole after a power cut, but may be the old one until ``sync_folder``.
    """
    is_link, path = os.path.islink(path), os.path.realpath(path)
    draft = f"{path}.{token()}{DRAFT_ENDING}"
    try:
        with open(draft, "xb") as file:
            _inherit_access(file.fileno(), path)
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        remove(draft)
        raise
    if durable and is_link:  # a folder that the caller does not know of
        sync_folder(os.path.dirname(path))


def restamp(path: str, data: bytes) -> None:
    """Write a few bytes in place, in one call. Renaming over a file makes ext4 flush it."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            os.ftruncate(descriptor, os.write(descriptor, data))
        finally:
            os.close(descriptor)
    except OSError:  # it is new, or another user's
        replace(path, data, durable=False)


def create(path: str) -> None:
    """An empty file, unless there is one, for whoever may use its folder."""
    with suppress(FileExistsError), open(path, "xb") as file:
        _inherit_access(file.fileno(), os.path.dirname(path))


def make_subfolder(path: str) -> None:
    """A folder for whoever may use its parent, so that a team can share a store."""
    parent = os.path.dirname(path)
    if not os.path.isdir(parent):
        make_subfolder(parent)
    with suppress(FileExistsError):
        os.mkdir(path)
        status = os.stat(parent)
        with suppress(OSError):
            os.chmod(path, stat.S_IMODE(status.st_mode))
            os.chown(path, status.st_uid, status.st_gid)


def copy_open_file(source: int, destination: str) -> None:
    """Copy inside the kernel, which shares the blocks where the filesystem can."""
    with open(destination, "xb") as file:
        with suppress(OSError):  # a quarter faster on ext4 than allocating page by page
            os.posix_fallocate(file.fileno(), 0, os.fstat(source).st_size)
        offset = 0
        with suppress(OSError, AttributeError):  # across filesystems, or an old C library
            while done := os.copy_file_range(source, file.fileno(), 1 << 30, offset):
                offset += done
        while done := os.sendfile(file.fileno(), source, offset, 1 << 30):
            offset += done
        if offset < os.fstat(file.fileno()).st_size:
            file.truncate(offset)


def copy(source: str, destination: str) -> None:
    require_regular(source)
    with open(source, "rb") as file:
        copy_open_file(file.fileno(), destination)


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def remove_tree(path: str) -> None:
    """As ``shutil.rmtree``, whose import alone costs the launcher a third of a Python start."""
    if os.path.islink(path) or not os.path.isdir(path):
        remove(path)
        return
    for name in names_in(path):
        remove_tree(os.path.join(path, name))
    os.rmdir(path)


@contextmanager
def freed_in_background(folder: Folder) -> Iterator[None]:
    """Delete the folder's large files within the block, and not wait for their space.

    Space is freed by whoever closes a file last, at a cost that grows with its size. An idle
    ``cat`` holds the files until we have let go, and then ends.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            paths = (folder / name for name in folder.databases())
            if large := [path for path in paths if os.path.getsize(path) > _SLOW_TO_FREE_BYTES]:
                reader, writer = os.pipe()
                stack.callback(os.close, writer)
                stack.callback(os.close, reader)
                opened = enumerate([os.devnull, os.devnull, *large], 1)
                actions = [(os.POSIX_SPAWN_OPEN, fd, path, os.O_RDONLY, 0) for fd, path in opened]
                os.posix_spawnp(
                    "cat", ["cat"], {}, file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0), *actions]
                )
        yield


def drafts_in(folder: str) -> list[str]:
    """What killed mergers left. They are dead only to a caller that holds the store's lock."""
    return [os.path.join(folder, name) for name in names_in(folder) if name.endswith(DRAFT_ENDING)]


def place_for_damaged(path: str) -> str:
    """A new name under which to keep what is taken out of ``path``, where MIOpen never looks."""
    folder = os.path.join(os.path.dirname(path), DAMAGED_FOLDER)
    make_subfolder(folder)
    return os.path.join(folder, f"{os.path.basename(path)}.{token()}.damaged")


def require_writable(folder: str) -> None:
    """Make ``folder`` if it is missing, and raise unless files can be made in it."""
    try:
        os.makedirs(folder, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), folder) from None
    if not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
        code = errno.EROFS if os.statvfs(folder).f_flag & os.ST_RDONLY else errno.EACCES
        raise OSError(code, os.strerror(code), folder)


def _inherit_access(descriptor: int, model: str) -> None:
    status = os.stat(model if os.path.exists(model) else os.path.dirname(model))
    with suppress(OSError):
        os.fchmod(descriptor, status.st_mode & (0o666 if stat.S_ISDIR(status.st_mode) else 0o777))
    with suppress(OSError):
        os.fchown(descriptor, -1, status.st_gid)
        os.fchown(descriptor, status.st_uid, -1)


def sync_folder(folder: str) -> None:
    with suppress(OSError):  # some network filesystems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
