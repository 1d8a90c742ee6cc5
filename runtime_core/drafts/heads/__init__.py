"""The graphs of draft heads: small networks that guess tokens from the hidden states of their target model."""

from runtime_core.drafts.heads.dflash import DFlash
from runtime_core.drafts.heads.eagle3 import Eagle3
from runtime_core.drafts.heads.head import Head, HeadGraph, Target, head_config
from runtime_core.drafts.heads.mtp import MTP

HEADS: dict[str, type[Eagle3 | DFlash]] = {"eagle3": Eagle3, "dflash": DFlash}

__all__ = ["HEADS", "MTP", "DFlash", "Eagle3", "Head", "HeadGraph", "Target", "head_config"]
