"""Executes notebook cells and parses their outputs."""

import gzip
import json
import os
import re
from base64 import b64decode
from contextlib import contextmanager
from unittest.mock import patch

from jupyter_client.manager import KernelManager
from markupsafe import Markup

from fleet.report.execute import _CurrentInterpreterSpecManager
from fleet.web import PLOTLY
from tests.support.commands import ROOT


class CellOutputs:
    """The HTML and chart titles in a list of MIME bundles."""

    def __init__(self, outputs):
        self.html = "".join(data.get("text/html", "") for data in outputs)
        self.charts = [data["text/plain"] for data in outputs if PLOTLY in data]

    @property
    def text(self):
        markup = re.sub(r"(?s)<(script|style|fleet-table).*?</\1>", " ", self.html)
        return " ".join([Markup(markup.replace("<p", " <p")).striptags(), *self.charts])

    def get_table(self, title):
        """Returns the values by column label of the only table whose title starts with `title`."""
        tables = [json.loads(gzip.decompress(b64decode(text))) for text in re.findall('data-sheet="(.*?)"', self.html)]
        [table_data] = [table_data for table_data in tables if table_data["title"].startswith(title)]
        return {column["label"]: column["values"] for column in table_data["columns"]}


def run_shipped_notebook(name, **parameters):
    """Executes the shipped notebook `name` in this process, and returns the outputs of all its cells."""
    outputs, namespace = [], {}

    def display(item, raw=False):
        outputs.append(item if raw else item.build_bundle()[0])

    with patch("fleet.views.blocks.display", display), patch("fleet.notebook.display", display):
        for cell in json.loads((ROOT / f"notebooks/{name}.ipynb").read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), namespace)
            if "parameters" in cell["metadata"].get("tags", ()):
                namespace |= parameters
    return CellOutputs(outputs)


class Kernel:
    def __init__(self, client):
        self.client = client

    def run_cell(self, code):
        """Executes `code` and returns its IOPub messages."""
        messages = []
        reply = self.client.execute_interactive(code, output_hook=messages.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]["evalue"]
        return messages

    def update_widget(self, widget, **state):
        """Sends a widget state update, as a browser would, and returns the resulting IOPub messages."""
        content = {"comm_id": widget, "data": {"method": "update", "state": state, "buffer_paths": []}}
        self.client.shell_channel.send(self.client.session.msg("comm_msg", content))
        messages = []
        while not messages or messages[-1]["content"].get("execution_state") != "idle":
            messages.append(self.client.get_iopub_msg(timeout=120))
        return messages


@contextmanager
def open_kernel(directory):
    manager = KernelManager(kernel_spec_manager=_CurrentInterpreterSpecManager())
    manager.start_kernel(env=os.environ | {"IPYTHONDIR": str(directory)}, cwd=directory)
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(120)
        yield Kernel(client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
