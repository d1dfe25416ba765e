"""What the pictures of the commands have in common."""

from matplotlib.figure import Figure

from datapipe.errors import UsageError


def save_figure(figure: Figure, path: str) -> None:
    """In the format that the file's name ends with."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path, dpi=110)
    except ValueError as error:
        raise UsageError(f"{path}: {error}. Name a .png, .svg or .pdf file.") from error
