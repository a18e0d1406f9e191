"""Users' text on its way to a terminal."""


def printable(text: str) -> str:
    """The text, with whatever a terminal would act on spelt out."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
