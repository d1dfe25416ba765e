"""What the pictures of the commands have in common."""

from matplotlib.figure import Figure

from datapipe._core.terminal import printable
from datapipe.errors import UsageError


def drawable(text: str) -> str:
    """Users' text with escapes in place of what a font or an SVG file cannot hold, such as bytes that are no UTF-8."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in printable(text))


def save_figure(figure: Figure, path: str) -> None:
    """In the format that the file's name ends with."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path, dpi=110)
    except ValueError as error:
        raise UsageError(f"{path}: {error}. Name a .png, .svg or .pdf file.") from error
