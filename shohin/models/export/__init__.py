"""Writing any model that Shohin reads as one GGUF file."""

from shohin.models.export.conversion import convert_model

__all__ = ["convert_model"]
