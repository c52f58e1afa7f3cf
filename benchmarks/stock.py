"""The baseline pipeline: papermill, then nbconvert, on a notebook of 12 small plotly charts that loads no data."""

import sys
from functools import cache
from pathlib import Path

import nbformat

from benchmarks.timing import measure_min_time, run_command

CHARTS = 12


@cache
def time_baseline_pipeline(temp_directory):
    cells = [
        "import plotly.graph_objects as go",
        *(f"go.Figure(go.Bar(x=[1, 2, 3], y=[{number}, 2, 1]))" for number in range(CHARTS)),
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.metadata.kernelspec = {"name": "python3", "language": "python", "display_name": "Python 3"}
    nbformat.write(notebook, temp_directory / "in.ipynb")
    bin_directory = Path(sys.executable).parent

    def render_notebook():
        run_command(bin_directory / "papermill", "in.ipynb", "out.ipynb", cwd=temp_directory)
        run_command(bin_directory / "jupyter", "nbconvert", "--to", "html", "out.ipynb", cwd=temp_directory)

    seconds, _ = measure_min_time(render_notebook, 2)
    assert (temp_directory / "out.ipynb").read_text().count("application/vnd.plotly.v1+json") == CHARTS
    return seconds
