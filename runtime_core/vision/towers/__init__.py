"""The vision towers, by the name that llama.cpp gives each kind."""

from runtime_core.vision.towers.base import Piece, Tower
from runtime_core.vision.towers.gemma4 import Gemma4Tower, Gemma4UnifiedTower
from runtime_core.vision.towers.qwen import QwenTower
from runtime_core.vision.towers.siglip import Gemma3Tower, SmolVLMTower

TOWERS: dict[str, type[Tower]] = {
    "idefics3": SmolVLMTower,
    "gemma3": Gemma3Tower,
    "gemma4v": Gemma4Tower,
    "gemma4uv": Gemma4UnifiedTower,
    "qwen3vl_merger": QwenTower,
}

__all__ = ["TOWERS", "Piece", "Tower"]
