"""Execution of a notebook with papermill, and its conversion to one self-contained page."""
