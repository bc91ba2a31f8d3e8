class FacekitError(Exception):
    """A problem that the user can fix. The message is one line that names the cause."""


class NoFaceError(FacekitError):
    """A photo has no face, no face that is clearly its subject, or one that cannot be judged."""


class TooLargeError(FacekitError):
    """A photo is past the limit of pixels."""


class CalibrationError(FacekitError):
    """The photos were read, but cannot support a threshold."""


class GalleryError(FacekitError):
    """The fault lies with the gallery's file, not with a photo."""


class UnknownPersonError(FacekitError):
    """Nobody is enrolled under a name."""


def first_line(error: BaseException) -> str:
    """A library's exception, short enough for a one-line message."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def check_share(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise FacekitError(f"{name} is {value!r}; it must be a number from 0 to 1")


def check_at_least(name: str, value: object, least: float) -> None:
    """A whole `least` asks for a whole number."""
    whole = isinstance(least, int)
    if not isinstance(value, int | float) or (whole and not isinstance(value, int)) or not value >= least:
        raise FacekitError(f"{name} is {value!r}; it must be a {'whole ' * whole}number of at least {least:g}")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise FacekitError(f"{name} is {value!r}; choose from {', '.join(choices)}")
