"""What the emulator raises."""


class Fault(Exception):
    """The kernel did what a GPU would not forgive. docs/emulator.md lists the kinds."""

    def __init__(self, kind, text):
        super().__init__(kind, text)
        self.kind, self.text = kind, text

    def __str__(self):
        return f"{self.kind}: {self.text}"
