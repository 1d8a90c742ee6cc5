"""The ways of guessing the next tokens."""

from runtime_core.drafts.drafters.base import Drafter
from runtime_core.drafts.drafters.dflash import DFlashDrafter
from runtime_core.drafts.drafters.eagle3 import Eagle3Drafter
from runtime_core.drafts.drafters.model import ModelDrafter
from runtime_core.drafts.drafters.ngram import NgramDrafter

__all__ = ["DFlashDrafter", "Drafter", "Eagle3Drafter", "ModelDrafter", "NgramDrafter"]
