"""Hosted and local embedding models for semantic search."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from loopwright.context import Context
from loopwright.errors import ConfigError, check_type, extra
from loopwright.folders import cache_folder
from loopwright.messages import Opaque, Prompt
from loopwright.models import Options, Request, call_models
from loopwright.models.errors import ModelError
from loopwright.models.request_guard import check_request_allowed
from loopwright.threads import in_thread, preload_module

if TYPE_CHECKING:
    from fastembed import TextEmbedding
    from numpy import float32
    from numpy.typing import NDArray

type Vectors = NDArray[float32]

BATCH_SIZE = 64
_DEFAULT_LOCAL_MODEL = "Xenova/all-MiniLM-L6-v2"
_LOAD_RETRY_SECONDS = 300
_MIN_SPLIT_CHARS = 64  # Every model accepts a text of this length.
_UNRELATED_SENTENCES = (
    "The ferry leaves at nine.",
    "Knead the dough until it is smooth.",
    "Interest rates fell last quarter.",
    "My knee hurts when I climb stairs.",
    "The compiler reports a type error.",
    "She plays cello in an orchestra.",
    "Volcanoes form where plates meet.",
    "The defendant pleaded not guilty.",
)


class VectorSpace(NamedTuple):
    """A model's `name`, `dimensions` and `baseline`. Only vectors of one space are comparable."""

    name: str
    dimensions: int
    baseline: float  # The mean cosine of unrelated texts: 0 for some models, 0.8 for others.

    def normalize_cosine(self, cosine: float) -> float:
        """Rescale `cosine` to about 0 for unrelated texts and 1 for identical texts."""
        return (cosine - self.baseline) / max(1 - self.baseline, 0.01)


class Embeddings:
    """The base class of embedding models. A subclass sets `name` and implements `embed`."""

    name: str = ""
    _vector_space: VectorSpace | None = None

    async def embed(self, texts: Sequence[str], *, query: bool, ctx: Context[Any] | None) -> Any:
        """Return one vector for each of `texts`, or raise `ModelError`.

        `query` is true for search queries and false for documents. `ctx` is None outside a run.

        A request has up to 64 texts. If it raises `ModelError(message, kind="overflow")`, or a
        server rejects it with HTTP 400, 413 or 422, each half is sent separately. A single rejected
        text is halved too, and gets the mean of its parts' vectors. If a text of at most 64
        characters is rejected while others are accepted, only keywords find it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `async def embed`.")

    async def compute_vectors(
        self, texts: Sequence[str], ctx: Context[Any] | None, *, query: bool = False
    ) -> Vectors:
        """Return validated unit vectors for `texts`. `ctx` and `query` are as for `embed`."""
        with extra("memory"):
            await preload_module("numpy")
            import numpy as np
        batches = [
            await self._embed_batch(texts[start : start + BATCH_SIZE], ctx, query)
            for start in range(0, len(texts), BATCH_SIZE)
        ]
        try:
            matrix = np.array([vector for batch in batches for vector in batch], np.float32)
        except ValueError, TypeError:
            matrix = np.empty(0, np.float32)
        if matrix.ndim != 2 or len(matrix) != len(texts) or not np.isfinite(matrix).all():
            raise ModelError(f"Expected {len(texts)} finite vectors of one size.", model=self.name)
        if self._vector_space and self._vector_space.dimensions != matrix.shape[1]:
            expected, actual = self._vector_space.dimensions, matrix.shape[1]
            self._vector_space = None
            raise ModelError(
                f"Expected vectors of dimension {expected}, got {actual}.", model=self.name
            )
        matrix /= np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
        return matrix

    async def _embed_batch(
        self, texts: Sequence[str], ctx: Context[Any] | None, query: bool
    ) -> Any:
        """Call `embed` with `texts`, `ctx` and `query`. Bisect an oversized batch or text."""
        try:
            return await self.embed(texts, query=query, ctx=ctx)
        except ModelError as error:
            if not _may_be_size_error(error):
                raise
            if len(texts) == 1 and len(texts[0]) <= _MIN_SPLIT_CHARS:
                if query or not self._vector_space:
                    raise
                # If a sample succeeds, this text causes the error, and must not block later ones.
                await self.embed(_UNRELATED_SENTENCES[:1], query=False, ctx=ctx)
                return [[0.0] * self._vector_space.dimensions]
        if len(texts) > 1:
            first_half, second_half = _bisect_sequence(texts)
            vectors = await self._embed_batch(first_half, ctx, query)
            return [*vectors, *await self._embed_batch(second_half, ctx, query)]
        vectors = await self.compute_vectors(_bisect_sequence(texts[0]), ctx, query=query)
        return [vectors.mean(axis=0)]

    async def get_vector_space(self, ctx: Context[Any] | None) -> VectorSpace:
        """Return the vector space. The first call embeds sample sentences, charged to `ctx`."""
        if self._vector_space is None:
            samples = await self.compute_vectors(_UNRELATED_SENTENCES, ctx)
            sample_count, dimensions = samples.shape
            cosines = samples @ samples.T
            baseline = float(cosines.sum() - cosines.trace()) / (sample_count * (sample_count - 1))
            name = f"{self.name or type(self).__name__}/{dimensions}"
            self._vector_space = VectorSpace(name, dimensions, baseline)
        return self._vector_space


def _may_be_size_error(error: ModelError) -> bool:
    """Return whether `error` may be a size limit. No code is standard, and llama.cpp uses 500."""
    is_invalid_request = error.status in (400, 413, 422)
    return is_invalid_request or error.kind == "overflow" or "too large" in error.message


def _bisect_sequence(items: Sequence[str]) -> list[Any]:
    return [items[: len(items) // 2], items[len(items) // 2 :]]


class _HostedEmbeddings(Embeddings):
    """The hosted model `spec` with `options`. A run reserves, charges and retries each request."""

    def __init__(self, spec: str, options: Options) -> None:
        from loopwright.models.embedding import embedding_model  # Imports aiohttp.

        self._model = embedding_model(spec, **options)
        self.name = self._model.origin

    async def embed(self, texts: Sequence[str], *, query: bool, ctx: Context[Any] | None) -> Any:
        request = Request(tuple(map(Prompt, texts)))
        if ctx:
            reply = await ctx.ask(request, model=self._model, purpose="embeddings")
        else:
            reply = await call_models([self._model], request)
        return [part.native["embedding"] for part in reply.parts if type(part) is Opaque]


class _LocalEmbeddings(Embeddings):
    """The fastembed model `model_id`, downloaded and loaded on first use."""

    def __init__(self, model_id: str) -> None:
        self.name = f"local:{model_id}"
        self._model_id = model_id
        self._model: TextEmbedding | None = None
        self._lock = threading.Lock()
        self._load_error = ""
        self._retry_time = 0.0

    async def embed(self, texts: Sequence[str], *, query: bool, ctx: Context[Any] | None) -> Any:
        check_request_allowed(self.name)

        def embed_texts() -> Any:
            model = self._get_model()
            return list(model.query_embed(texts) if query else model.passage_embed(texts))

        return await in_thread(embed_texts)

    def _get_model(self) -> TextEmbedding:
        with self._lock:
            # Cache a failure, or an offline machine waits for the download at every prompt.
            if self._model is None and time.monotonic() >= self._retry_time:
                try:
                    self._model = _load_fastembed_model(self._model_id)
                except ConfigError, ImportError:
                    raise
                except Exception as error:
                    self._load_error = f"Cannot load the embedding model: {error}"
                    self._retry_time = time.monotonic() + _LOAD_RETRY_SECONDS
            if self._model is None:
                raise ModelError(self._load_error, model=self.name)
            return self._model


_get_local_embeddings = cache(_LocalEmbeddings)


def _load_fastembed_model(model_id: str) -> TextEmbedding:
    with extra("memory"):
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
    supported_ids = {model["model"].lower() for model in TextEmbedding.list_supported_models()}
    if model_id.lower() not in supported_ids:
        if model_id != _DEFAULT_LOCAL_MODEL:
            raise ConfigError(
                f"fastembed has no model {model_id!r}. See TextEmbedding.list_supported_models(), "
                "or register the model with TextEmbedding.add_custom_model()."
            )
        source = ModelSource(hf=model_id)
        TextEmbedding.add_custom_model(model_id, PoolingType.MEAN, True, source, 384)
    # Additional ONNX threads would busy-wait, and each concurrent call has its own thread.
    return TextEmbedding(model_id, str(cache_folder() / "embeddings"), threads=1)


def embeddings(spec: str, **options: Unpack[Options]) -> Embeddings:
    """Return the embedding model named by `spec`: `local`, `local:NAME` or `provider:name`.

    For a provider, `options` are those of `model`, such as `base_url`, `api_key` and `price`.

    `local` is `Xenova/all-MiniLM-L6-v2` through fastembed, which is for English. It raises
    `ConfigError` on Python 3.15, where the `memory` extra omits fastembed. A provider's model, such
    as `openai:text-embedding-3-small`, is reserved, charged and retried like a model call. That
    route has not been run against a hosted provider.

    `LOOPWRIGHT_EMBEDDINGS=none` makes `embeddings="auto"` search by keyword. On Postgres, the
    pgvector extension is created on first use if the role may do so.
    """
    check_type("spec", spec, str, "a model name such as 'local'")
    prefix, _, name = spec.partition(":")
    if prefix.strip().lower() != "local" or options:
        return _HostedEmbeddings(spec, options)
    if sys.version_info >= (3, 15) and not find_spec("fastembed"):
        raise ConfigError(
            f"embeddings={spec!r} requires fastembed, which the 'memory' extra omits on Python "
            "3.15 and later because onnxruntime has no build for it. Use Python 3.14, a hosted "
            "model such as 'openai:text-embedding-3-small', or embeddings=None for keyword search."
        )
    return _get_local_embeddings(name.strip() or _DEFAULT_LOCAL_MODEL)


def resolve_embeddings(setting: str | Embeddings | None) -> Embeddings | None:
    """Return the embedding model that `setting` selects, or None for keyword search."""
    if setting == "auto":
        setting = os.environ.get("LOOPWRIGHT_EMBEDDINGS", "").strip()
        setting = setting or ("local" if find_spec("fastembed") else None)
    if isinstance(setting, str):
        return None if setting.lower() == "none" else embeddings(setting)
    check_type("embeddings", setting, Embeddings | None, "a model name, an Embeddings or None")
    return setting
