"""The one error that the plugin raises for users."""


class ConfigurationError(ValueError):
    """A setting that cannot work, reported with its name, the cause and the remedy."""

    def __init__(self, option: str, cause: str, remedy: str) -> None:
        super().__init__(option, cause, remedy)

    def __str__(self) -> str:
        option, cause, remedy = self.args
        return f"{option}: {cause}. {remedy}."
