"""Serve the built site on loopback."""

import argparse
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks import SITE, cli
from benchmarks.results import UsageError

_LOOPBACK = "127.0.0.1"


def server(folder: Path, port: int) -> ThreadingHTTPServer:
    if not (folder / "index.html").exists():
        raise UsageError(f"there is no site in {folder}: run `./nox -s bench` or `./nox -s docs`")
    try:
        handler = partial(SimpleHTTPRequestHandler, directory=folder)
        return ThreadingHTTPServer((_LOOPBACK, port), handler)
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot use port {port} ({error}): choose another with --port") from None


def main(arguments: argparse.Namespace) -> int:
    with server(SITE, arguments.port) as site, suppress(KeyboardInterrupt):
        print(f"Serving http://{_LOOPBACK}:{site.server_port}/ until Ctrl-C", flush=True)
        site.serve_forever()
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="serve", description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one; default: 8000")
    cli.run(parser, main)
