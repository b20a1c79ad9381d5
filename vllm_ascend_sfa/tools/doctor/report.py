"""The rows that the doctor prints."""


def show(label: str, text: str) -> None:
    # A vendor library may abort the process at the next step.
    print(f"{label:<25}  {text}", flush=True)


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"
