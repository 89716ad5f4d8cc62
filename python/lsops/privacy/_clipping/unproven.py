"""Why one pass over several units cannot stand for each of them alone."""


class Unproven(Exception):
    """No error of the script's: the units are worked one at a time instead.

    Attributes:
        reason: What was seen, and after a semicolon how to be fast.
        line: Where in the script, if that is known.
        is_final: An experiment has shown a clear difference, so no later one can be trusted.
        is_mild: It is likely to pass, and so worth no warning at first.
    """

    def __init__(
        self, reason: str, line: str = "", is_final: bool = False, is_mild: bool = False
    ) -> None:
        super().__init__(reason, line, is_final, is_mild)
        self.reason, self.line, self.is_final, self.is_mild = reason, line, is_final, is_mild

    def __str__(self) -> str:
        return f"at {self.line}, {self.reason}" if self.line else self.reason
