"""Embedders and rerankers: models whose sequences end in pooling, where a chat model's end in sampling."""

from runtime_core.embeddings.model import PoolingModel
from runtime_core.embeddings.pooler import Pooler

__all__ = ["Pooler", "PoolingModel"]
