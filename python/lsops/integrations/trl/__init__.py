"""Private fine-tuning of chat models with TRL's trainers."""

from importlib.util import find_spec

if find_spec("trl") is None:
    raise ModuleNotFoundError("TRL's private trainers need trl; install lsops[trl]", name="trl")

from ._dpo import PrivateDPOTrainer
from ._json_lines import load_conversations
from ._sft import PrivateSFTTrainer

__all__ = ["PrivateDPOTrainer", "PrivateSFTTrainer", "load_conversations"]
