"""Access to the typed rows from which frames are built."""

from fleet.migration import Frame


def get_rows(migration, frame_name):
    """Returns the `Row` objects of the frame `frame_name`, whose reasons are objects rather than formatted text."""
    return migration._context.run_builder(Frame.get_by_name(frame_name).builder)
