"""tileq's formats and kernels in transformers. Importing this registers the quantizer "tileq"."""

from tileq.transformers._config import TileqConfig
from tileq.transformers._gguf.load import from_gguf
from tileq.transformers._layers import Embedding, Experts
from tileq.transformers._quantizer import TileqQuantizer

__all__ = ["Embedding", "Experts", "TileqConfig", "TileqQuantizer", "from_gguf"]
