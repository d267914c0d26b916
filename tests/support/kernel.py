"""A real Jupyter kernel in a lab's folder, and what its cells show."""

import os
import re
import sys
from dataclasses import dataclass, field

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from tests.support.lab import TIMEOUT


@dataclass
class Cell:
    text: str = ""
    """Both streams, and the cell's value."""
    displays: list = field(default_factory=list)
    """Each state of what it has displayed, by MIME type."""
    error: str | None = None
    traceback: str = ""


class _Manager(KernelManager):
    kernel_spec = KernelSpec(
        argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    )


class Kernel:
    def __init__(self, lab, **env):
        self._manager = _Manager(ip="127.0.0.1")
        self._manager.start_kernel(cwd=lab.path, env=os.environ | lab.env | env)
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(TIMEOUT)

    def execute(self, code, raises=None, interrupt_if=None):
        """Runs a cell, and interrupts it once `interrupt_if(cell)` holds."""
        cell = Cell()

        def take(message):
            nonlocal interrupt_if
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                cell.text += content["text"]
            elif kind == "execute_result":
                cell.text += content["data"]["text/plain"]
            elif kind in ("display_data", "update_display_data"):
                cell.displays.append(content["data"])
            elif kind == "error":
                cell.error = content["ename"]
                cell.traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            if interrupt_if and interrupt_if(cell):
                interrupt_if = None
                self._manager.interrupt_kernel()

        self._client.execute_interactive(
            code, output_hook=take, timeout=TIMEOUT, stop_on_error=False
        )
        assert cell.error == raises, cell.text + cell.traceback
        return cell

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
