"""The drafters, one for each strategy. A drafter guesses tokens, and the speculator decides how many to ask for."""

from runtime_core.drafts.drafters.base import Drafter
from runtime_core.drafts.drafters.dflash import DFlashDrafter
from runtime_core.drafts.drafters.eagle3 import Eagle3Drafter
from runtime_core.drafts.drafters.model import ModelDrafter
from runtime_core.drafts.drafters.ngram import NgramDrafter

__all__ = ["DFlashDrafter", "Drafter", "Eagle3Drafter", "ModelDrafter", "NgramDrafter"]
