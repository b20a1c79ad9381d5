"""What became of the user's options, kept for the start-up table."""

from dataclasses import dataclass, field

from vllm.config import ModelConfig


@dataclass
class OptionRecord:
    translated: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def notice(self, sentence: str) -> None:
        if sentence not in self.notices:
            self.notices.append(sentence)


def option_record(model: ModelConfig) -> OptionRecord:
    """It lives on the model's config, which reaches every worker and is shared with the draft."""
    return vars(model).setdefault("_ascend_sfa_options", OptionRecord())
