"""An asv plugin: the running interpreter as an environment with a stable name.

asv's own "existing" environment is named after the interpreter's path, which would split a series
whenever the checkout moves, and publish the path.
"""

import sys
from typing import Any

from asv.environment import ExistingEnvironment


class HostEnvironment(ExistingEnvironment):  # type: ignore[misc]
    tool_name = "host"

    def __init__(self, conf: Any, python: str, requirements: Any, tagged_env_vars: Any) -> None:
        super().__init__(conf, "same", requirements, tagged_env_vars)

    @property
    def python(self) -> str:
        return f"{sys.version_info.major}.{sys.version_info.minor}"

    @property
    def name(self) -> str:
        return f"host-py{self.python}"
